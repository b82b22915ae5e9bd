// What kernels for the CPU are written with: buffers, masks and conversions.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "KernelBuilder.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

static Type withElement(Value vector, Type element) {
  return cast<VectorType>(vector.getType()).clone(element);
}

KernelBuilder::KernelBuilder(ModuleOp module, StringRef name,
                             const VectorUnit &unit,
                             ArrayRef<StringRef> scalars,
                             ArrayRef<Buffer> buffers, bool isRouted)
    : ExprBuilder(module.getLoc(), module.getBody(), module.getBody()->end()),
      isRouted(isRouted), convertsHalves(unit.convertsHalves) {
  SmallVector<StringRef> names = {"first", "end"};
  llvm::append_range(names, scalars);
  SmallVector<Buffer> all(buffers);
  if (isRouted) {
    names.append({"groups", "tasks"});
    all.insert(all.begin(), {"ends", getI32Type()});
  }
  SmallVector<Type> types(names.size(), getIndexType());
  for (const Buffer &buffer : all) {
    names.push_back(buffer.name);
    types.push_back(MemRefType::get(ShapedType::kDynamic, buffer.element));
  }
  function = func::FuncOp::create(*this, name, getFunctionType(types, {}));
  setInsertionPointToEnd(function.addEntryBlock());
  for (StringRef own : names)
    nameArgument(function.front(), own);
  setInsertionPoint(func::ReturnOp::create(*this));
}

Expr KernelBuilder::index(int64_t value) {
  return emit<arith::ConstantOp>(getIndexAttr(value));
}

Expr KernelBuilder::words(ArrayRef<int32_t> values) {
  return emit<arith::ConstantOp>(cast<TypedAttr>(getI32VectorAttr(values)));
}

Expr KernelBuilder::round(Expr floats) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of a float.
  Expr magic = floats.like(12582912.0);
  return (floats + magic).bitcast(getI32Type()) - magic.bitcast(getI32Type());
}

Expr KernelBuilder::callIntrinsic(StringRef name, Type result,
                                  ValueRange operands) {
  return wrap(LLVM::CallIntrinsicOp::create(*this, result, getStringAttr(name),
                                            operands)
                  .getResult(0));
}

Expr KernelBuilder::allocate(int64_t count) {
  InsertionGuard guard(*this);
  setInsertionPointToStart(&function.front());
  return wrap(memref::AllocaOp::create(*this,
                                       MemRefType::get(count, getI32Type()),
                                       getI64IntegerAttr(kCacheLine)));
}

Expr KernelBuilder::view(Expr bytes, Expr start, Expr count, Type element) {
  return wrap(memref::ViewOp::create(
      *this, MemRefType::get(ShapedType::kDynamic, element), bytes, start,
      ValueRange{count}));
}

Expr KernelBuilder::skip(Expr buffer, Expr count) {
  OpFoldResult size = Value(emit<memref::DimOp>(buffer, 0) - count),
               step = getIndexAttr(1);
  return wrap(memref::ReinterpretCastOp::create(
      *this, buffer, OpFoldResult(Value(count)), ArrayRef(size),
      ArrayRef(step)));
}

Expr KernelBuilder::mask(int64_t lanes, Expr valid) {
  return emit<vector::CreateMaskOp>(VectorType::get(lanes, getI1Type()),
                                    ValueRange{valid});
}

Expr KernelBuilder::gather(Expr buffer, Expr start, Expr offsets) {
  Type type = withElement(offsets, getElementTypeOrSelf(buffer));
  return emit<vector::GatherOp>(
      cast<VectorType>(type), buffer, ValueRange{start}, offsets,
      constant(withElement(offsets, getI1Type()), -1), constant(type, 0));
}

Expr KernelBuilder::load(Expr buffer, Expr position) {
  return emit<memref::LoadOp>(buffer, ValueRange{position});
}

Expr KernelBuilder::load(Expr buffer, Expr position, int64_t lanes) {
  return emit<vector::LoadOp>(
      VectorType::get(lanes, getElementTypeOrSelf(buffer)), buffer,
      ValueRange{position});
}

Expr KernelBuilder::load(Expr buffer, Expr position, int64_t lanes,
                         Expr valid) {
  auto type = VectorType::get(lanes, getElementTypeOrSelf(buffer));
  auto loadPart = [&] {
    return Exprs{emit<vector::MaskedLoadOp>(type, buffer, ValueRange{position},
                                            mask(lanes, valid),
                                            constant(type, 0))};
  };
  return branch(valid < index(lanes), loadPart,
                [&] { return Exprs{load(buffer, position, lanes)}; })[0];
}

void KernelBuilder::store(Expr value, Expr buffer, Expr position) {
  if (isa<VectorType>(value.getType()))
    vector::StoreOp::create(*this, value, buffer, ValueRange{position});
  else
    memref::StoreOp::create(*this, value, buffer, ValueRange{position});
}

void KernelBuilder::store(Expr value, Expr buffer, Expr position, Expr valid) {
  auto type = cast<VectorType>(value.getType());
  auto storePart = [&] {
    vector::MaskedStoreOp::create(*this, buffer, ValueRange{position},
                                  mask(type.getNumElements(), valid), value);
    return Exprs();
  };
  branch(valid < index(type.getNumElements()), storePart, [&] {
    store(value, buffer, position);
    return Exprs();
  });
}

Type KernelBuilder::getStorageType(Type type) {
  bool isNarrow = type.isFloat() && type.getIntOrFloatBitWidth() < 32;
  return isNarrow
             ? IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth())
             : type;
}

Expr KernelBuilder::widen(Expr stored, Type type) {
  Type f32 = getF32Type(), i32 = getI32Type();
  if (type.isF32())
    return stored.bitcast(type);
  if (type.isF16() && convertsHalves)
    return stored.bitcast(type).convert(f32);
  Expr bits = stored.bitcast(getI16Type()).convert(i32) << 16;
  if (type.isBF16())
    return bits.bitcast(f32);
  // The fields move to their places, and a product corrects the exponent.
  Expr magnitude = (bits & 0x7FFF0000).shiftDown(3);
  Expr finite = magnitude.bitcast(f32) * bits.bitcast(f32).like(0x1p112);
  return (select(magnitude < bits.like(0x0F800000p0), finite.bitcast(i32),
                 magnitude + 0x70000000) |
          (bits & INT32_MIN))
      .bitcast(f32);
}

/// Rounds `floats` to f16 with plain arithmetic.
static Expr roundToHalves(KernelBuilder &b, Expr floats) {
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  Expr bits = floats.bitcast(i32), magnitude = bits & INT32_MAX;
  Expr subnormal = b.round(magnitude.bitcast(f32) * floats.like(0x1p24));
  Expr normal =
      (magnitude + (0xFFF - (112 << 23)) + (magnitude.shiftDown(13) & 1)) >> 13;
  Expr half = b.select(magnitude.bitcast(f32) < floats.like(0x1p-14), subnormal,
                       normal.min(bits.like(0x7C00p0)));
  half =
      b.select(bits.like(0x7F800000p0) < magnitude, bits.like(0x7E00p0), half);
  return (half | (bits.shiftDown(16) & 0x8000)).convert(b.getI16Type());
}

Expr KernelBuilder::narrow(Expr floats, Type type) {
  if (type.isF32())
    return floats;
  if (type.isF16() && !convertsHalves)
    return roundToHalves(*this, floats);
  if (type.isF16())
    return floats.convert(type).bitcast(getI16Type());
  Expr bits = floats.bitcast(getI32Type());
  Expr rounded = (bits + 0x7FFF + (bits.shiftDown(16) & 1)).shiftDown(16);
  Expr isNaN = emit<arith::CmpFOp>(arith::CmpFPredicate::UNO, floats, floats);
  return emit<arith::TruncIOp>(
      withElement(floats, getI16Type()),
      select(isNaN, constant(bits.getType(), 0x7FC0), rounded));
}
