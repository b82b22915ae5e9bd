// The types of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_HUSKTYPES_TD
#define HUSK_DIALECT_HUSK_IR_HUSKTYPES_TD

include "husk/Dialect/Husk/IR/HuskBase.td"

def Husk_TensorType : Husk_Type<"Tensor", "tensor"> {
  let summary = "plain PyTorch tensor";
  let description = [{
    A reference to mutable storage, as in PyTorch: views alias it and in-place
    ops write to it. `?` stands for a size or stride known only at run time.
    Without `strides` the tensor is contiguous, and without `device` it is on
    the CPU. `"cuda"` without a number is the GPU that the arguments are on.
    Signless integers are PyTorch's signed ones, and `i1` is `bool`.

    ```mlir
    !husk.tensor<?x64xf32>
    !husk.tensor<4x8xcomplex<f32>, strides [1, 4], device "cuda:0", conj, neg>
    ```
  }];
  let parameters = (ins
    ArrayRefParameter<"int64_t">:$shape,
    "::mlir::Type":$elementType,
    ArrayRefParameter<"int64_t">:$strides,
    StringRefParameter<>:$device,
    "bool":$conj,
    "bool":$neg);
  let builders = [
    TypeBuilderWithInferredContext<(ins "::llvm::ArrayRef<int64_t>":$shape,
                                        "::mlir::Type":$elementType,
                                        CArg<"::llvm::StringRef", "\"cpu\"">:$device), [{
      return $_get(elementType.getContext(), shape, elementType,
                   ::llvm::ArrayRef<int64_t>(), device, false, false);
    }]>];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int64_t getRank() const { return getShape().size(); }
    bool isContiguous() const { return getStrides().empty(); }
    bool hasStaticShape() const;
    /// The shape must be static.
    int64_t getNumElements() const;
    /// The strides, also of a contiguous tensor. Some may be dynamic.
    ::llvm::SmallVector<int64_t> computeStrides() const;
    /// The type of a contiguous tensor on the same device.
    TensorType getDense(::llvm::ArrayRef<int64_t> shape,
                        ::mlir::Type elementType) const {
      return get(shape, elementType, getDevice());
    }
    /// The type of a view of such a tensor: `shape`, and unknown strides.
    TensorType getView(::llvm::ArrayRef<int64_t> shape) const;
  }];
}

def Husk_ObjectType : Husk_Type<"Object", "object"> {
  let summary = "Python object";
  let description = [{
    A reference to an instance of exactly the named `husk.class`. The instance
    of a tensor subclass also has the metadata that it shows to PyTorch.

    ```mlir
    !husk.object<@list>
    !husk.object<@Int8Tensor, !husk.tensor<64x256xf32>>
    ```
  }];
  let parameters = (ins "::mlir::FlatSymbolRefAttr":$cls,
                        OptionalParameter<"::husk::TensorType">:$tensor);
  let assemblyFormat = "`<` $cls (`,` qualified($tensor)^)? `>`";
}

def Husk_LiteralType : Husk_Type<"Literal", "literal"> {
  let summary = "immutable Python value";
  let description = [{
    A number, string, dtype, function or the like. The trace has already acted
    on it, so the compiler only ever compares it with another.
  }];
}

def Husk_AnyType : Husk_Type<"Any", "any"> {
  let summary = "Python value of any type";
  let description = [{
    A function that takes it serves every class, as Python's do, and a lookup
    that gives it accepts whatever it finds. A trace knows every type, so this
    is for IR that is written by hand. None is left after desugaring.
  }];
}

def Husk_PackedType : Husk_Type<"Packed", "packed"> {
  let summary = "packed weight";
  let description = [{
    A quantized matrix of `rows` outputs by `columns` inputs, in the order in
    which its kernel reads it. That order follows from the device.

    ```mlir
    !husk.packed<64, 256>
    !husk.packed<64, 256, device "cuda:0">
    ```
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$columns,
                        StringRefParameter<"", "\"cpu\"">:$device);
  let builders = [
    TypeBuilder<(ins "int64_t":$rows, "int64_t":$columns), [{
      return $_get($_ctxt, rows, columns, "cpu");
    }]>];
  let assemblyFormat = "`<` $rows `,` $columns (`,` `device` $device^)? `>`";
  let genVerifyDecl = 1;
}

def Husk_Reference : AnyTypeOf<[Husk_TensorType, Husk_ObjectType]>;
def Husk_Number : AnyTypeOf<[I1, I64, F64]>;
def Husk_Value : AnyTypeOf<[Husk_Reference, Husk_LiteralType, Husk_Number,
                            Husk_AnyType]>;
def Husk_Holder : AnyTypeOf<[Husk_Reference, Husk_AnyType]>;

#endif // HUSK_DIALECT_HUSK_IR_HUSKTYPES_TD
