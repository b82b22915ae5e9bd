// Runs the object ops of a program at compile time, and keeps the other ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_EVALUATOR_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_EVALUATOR_H

#include "Heap.h"
#include "husk/Dialect/Husk/IR/Lookup.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/IRMapping.h"

#include <variant>

namespace mlir::scf {
class ForOp;
class IfOp;
} // namespace mlir::scf

namespace husk {

using Values = llvm::SmallVector<mlir::Value>;

/// A Python exception on its way up.
struct Raised {
  mlir::Location loc;
  std::string type, message;

  std::string str() const { return type + ": " + message; }
};

/// How an op ends: with values, with an exception, or with a diagnostic.
class Outcome {
public:
  Outcome(Values values) : content(std::move(values)) {}
  Outcome(Raised raised) : content(std::move(raised)) {}
  Outcome(mlir::LogicalResult error) { assert(mlir::failed(error)); }
  Outcome(const mlir::InFlightDiagnostic &) {}

  Values *getValues() { return std::get_if<Values>(&content); }
  const Raised *getRaised() const { return std::get_if<Raised>(&content); }
  bool isDiagnostic() const { return content.index() == 0; }

private:
  std::variant<std::monostate, Values, Raised> content;
};

/// A partial evaluator. Each op is first copied with its operands mapped, so it
/// sees the values of this very call, and its errors carry the call stack.
class Evaluator {
public:
  /// What remains of the program is appended to `body`.
  Evaluator(mlir::Block &body, const mlir::SymbolTable &symbols,
            uint64_t maxSteps);

  /// Evaluates `entry`, whose arguments `body` has too.
  mlir::LogicalResult runEntry(mlir::func::FuncOp entry);

private:
  /// One call of a function.
  struct Frame {
    mlir::IRMapping mapping;
    mlir::Operation *caller = nullptr;

    mlir::Location locate(mlir::Operation *op) const;
    Values lookup(mlir::ValueRange values) const;
  };

  /// One access to an attribute, on behalf of `op`.
  struct Request {
    mlir::Operation *op = nullptr;
    Access access = Access::Get;
    mlir::Value object;
    mlir::StringAttr name;
    /// What is assigned, if anything, and then what else a case takes.
    Values arguments;
    uint64_t caseIndex = 0;
    ClassOp cls;

    Raised raise(const llvm::Twine &message) const;
    Raised raiseMissing() const;
    llvm::StringRef getClassName() const;
  };

  // Evaluator.cpp: calls, entries and dispatch.
  Outcome run(mlir::Block &block, mlir::ValueRange arguments, Frame &frame);
  Outcome step(mlir::Operation *original, Frame &frame);
  /// Nothing if `op` stays in the program.
  std::optional<Outcome> tryToEvaluate(mlir::Operation *op);
  Outcome call(mlir::Operation *op, mlir::FlatSymbolRefAttr callee,
               mlir::ValueRange arguments);
  Outcome callCase(mlir::Operation *op, Member member, mlir::ArrayAttr cases,
                   uint64_t index, mlir::ValueRange arguments);
  /// The value of a literal, of a boolean, or of the symbol of an instance.
  mlir::Value materialize(mlir::Attribute held);
  mlir::Value materializeText(const llvm::Twine &text);
  /// The class of `object`, once it is known to be an object that has entries.
  mlir::FailureOr<ClassOp> getClass(mlir::Operation *op, mlir::Value object);
  /// Null if there is no such entry.
  mlir::FailureOr<mlir::Value> load(mlir::Operation *op, Heap::Place place);
  /// Gets, sets or deletes what `place` holds. A set stores the first argument.
  Outcome accessEntry(mlir::Operation *op, Access access, Heap::Place place,
                      mlir::ValueRange arguments,
                      llvm::function_ref<Outcome()> onMissing);
  Outcome evaluateEntry(mlir::Operation *op, Access access,
                        mlir::Attribute key);
  Outcome evaluate(IsOp op);
  Outcome evaluate(ExpectOp op);
  Outcome evaluate(DispatchOp op);

  // Attributes.cpp: CPython's attribute protocol.
  Outcome evaluate(AttributeAccess op);
  Outcome evaluate(VarsOp op);
  Outcome access(const Request &request, AttributeAccess op);
  Outcome accessWithHooks(const Request &request);
  Outcome accessGenerically(const Request &request);
  Outcome accessOnClass(const Request &request, Resolution found);
  Outcome accessBuiltin(const Request &request, const TensorAttribute &builtin);
  Outcome accessSlot(const Request &request, SlotOp slot);
  Outcome accessCached(const Request &request, CachedPropertyOp property);
  Outcome findDictionary(Request request, const llvm::Twine &message);
  Outcome runMember(const Request &request, Member member,
                    mlir::ArrayAttr cases);
  /// Nothing if the class has no such hook.
  std::optional<Outcome> runHook(Request request, llvm::StringRef hook);
  Outcome callMethod(Request request, CallMethodOp op);
  Outcome callObjectHook(Request request, Access access);

  // ControlFlow.cpp: regions.
  Outcome evaluate(TryOp op, Frame &frame);
  Outcome evaluate(mlir::scf::IfOp op, Frame &frame);
  Outcome evaluate(mlir::scf::ForOp op, Frame &frame);
  struct Path;
  class Loop;
  Path follow(mlir::Block &block, mlir::ValueRange arguments, Frame &frame,
              mlir::Block &into);
  mlir::Value valueOf(Heap::Entry entry);

  mlir::Block &body;
  mlir::OpBuilder builder;
  const mlir::SymbolTable &symbols;
  ClassHierarchy hierarchy;
  Heap heap;

  /// Constants and inputs go to the start of `body`, where all paths see them.
  llvm::DenseMap<mlir::Attribute, mlir::Value> materialized;
  mlir::Operation *lastMaterialized = nullptr;
  /// The method and the object behind each literal that stands for a bound one.
  llvm::DenseMap<mlir::Value, std::pair<MethodOp, mlir::Value>> methods;
  /// How many ops that catch exceptions are running.
  unsigned catching = 0;
  /// Whether a `husk.hasattr` is running, which does not need the value.
  bool probing = false;
  unsigned depth = 0;
  uint64_t stepsLeft;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_EVALUATOR_H
