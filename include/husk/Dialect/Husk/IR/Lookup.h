// Attribute lookup and handler order, as CPython and PyTorch define them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_LOOKUP_H
#define HUSK_DIALECT_HUSK_IR_LOOKUP_H

#include "husk/Dialect/Husk/IR/TensorAttributes.h"

#include <map>

namespace husk {

enum class Access : uint8_t { Get, Set, Delete };

/// What answers for an attribute: at most one of the three.
struct Resolution {
  bool inDictionary = false;
  Member member;
  const TensorAttribute *builtin = nullptr;

  explicit operator bool() const { return inDictionary || member || builtin; }
};

/// Answers questions about the classes of one module. Every pass that looks a
/// name up does it here. A null class is a `@Tensor` that is not declared.
class ClassHierarchy {
public:
  explicit ClassHierarchy(const mlir::SymbolTable &symbols)
      : symbols(symbols) {}

  /// The class of a value of `type`. For a plain tensor that is `@Tensor`.
  ClassOp getClass(mlir::Type type) const;

  /// `cls.__mro__`. If there is none, emits an error and returns an empty list.
  llvm::ArrayRef<ClassOp> getOrder(ClassOp cls, unsigned depth = 0);

  /// Whether the instances of `cls` have a `__dict__`.
  bool hasDictionary(ClassOp cls);

  /// What the first class along the order of `cls` has under `name`. With
  /// `after`, the search starts behind that class, as `super()` does.
  Resolution find(ClassOp cls, llvm::StringRef name, ClassOp after = {});

  /// CPython's generic getattr, setattr or delattr, for an instance of `cls`
  /// whose dictionary does or does not have `name`.
  Resolution resolve(Access access, ClassOp cls, llvm::StringRef name,
                     bool isInDictionary);

  /// The classes whose handlers PyTorch tries for arguments of `types`, in its
  /// order.
  llvm::SmallVector<ClassOp> orderHandlers(Protocol protocol,
                                           mlir::TypeRange types);

  /// The table in which `cls`, one of those, finds the operator `name`; or
  /// else the table in which it starts to look.
  HandlersOp findTable(ClassOp cls, Protocol protocol, llvm::StringRef name);

private:
  HandlersOp getHandlers(ClassOp cls, Protocol protocol);

  const mlir::SymbolTable &symbols;
  /// A map that keeps its values in place, since `getOrder` hands out views.
  std::map<mlir::Operation *, llvm::SmallVector<ClassOp>> orders;
};

/// Whether values of the types `given` can stand where `declared` are.
bool conforms(mlir::TypeRange given, mlir::TypeRange declared);

/// The function that is case `index` of `member`, whose list is `cases`. Emits
/// an error at `user` if the trace holds no such case, or if it does not take
/// `arguments`.
mlir::FailureOr<mlir::FlatSymbolRefAttr>
selectCase(mlir::Operation *user, Member member, mlir::ArrayAttr cases,
           uint64_t index, mlir::TypeRange arguments,
           const mlir::SymbolTable &symbols);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_LOOKUP_H
