// What kernels for CUDA are written with: pointers, and the warp's
// instructions.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "DeviceBuilder.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

#include <numbers>

using namespace mlir;
using namespace husk;

static constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

DeviceBuilder::DeviceBuilder(gpu::GPUModuleOp module, StringRef name,
                             ArrayRef<std::string> scalars,
                             ArrayRef<std::string> buffers, bool isRouted)
    : ExprBuilder(module.getLoc(), module.getBody(), module.getBody()->end()),
      isRouted(isRouted) {
  SmallVector<std::string> names(scalars);
  if (isRouted)
    names.append({"groups", "ends"});
  llvm::append_range(names, buffers);
  SmallVector<Type> types(scalars.size() + isRouted, getI32Type());
  types.resize(names.size(), getType<LLVM::LLVMPointerType>(kGlobalSpace));
  function = gpu::GPUFuncOp::create(*this, name, getFunctionType(types, {}));
  for (StringRef own : names)
    nameArgument(function.front(), own);
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), getUnitAttr());
  function.setKnownBlockSize(ArrayRef<int32_t>{kThreads, 1, 1});
  // Otherwise ptxas may spill a register or two to fit one more block.
  setResidentBlocks(1);
  setInsertionPointToEnd(&function.front());
  setInsertionPoint(gpu::ReturnOp::create(*this));
}

Expr DeviceBuilder::toInteger(Value index) {
  return emit<arith::IndexCastUIOp>(getI32Type(), index);
}

Expr DeviceBuilder::getThread() {
  return toInteger(gpu::ThreadIdOp::create(*this, gpu::Dimension::x));
}

Expr DeviceBuilder::getBlock(gpu::Dimension axis) {
  if (blockX && axis == gpu::Dimension::x)
    return blockX;
  return toInteger(gpu::BlockIdOp::create(*this, axis));
}

Expr DeviceBuilder::getNumBlocks(gpu::Dimension axis) {
  return toInteger(gpu::GridDimOp::create(*this, axis));
}

Expr DeviceBuilder::allocateShared(int64_t bytes) {
  // An array without a size is the one that the launch gives a size.
  constexpr StringLiteral kName = "shared_memory";
  constexpr int64_t kAlignment = 1024;
  auto module = function->getParentOfType<gpu::GPUModuleOp>();
  auto global = module.lookupSymbol<LLVM::GlobalOp>(kName);
  if (!global) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(module.getBody());
    global =
        LLVM::GlobalOp::create(*this, LLVM::LLVMArrayType::get(getI8Type(), 0),
                               /*isConstant=*/false, LLVM::Linkage::External,
                               kName, Attribute(), kAlignment, kSharedSpace);
  }
  if (auto earlier = function->getAttrOfType<IntegerAttr>(kSharedBytesAttr))
    bytes = std::max(bytes, earlier.getInt());
  function->setAttr(kSharedBytesAttr, getI64IntegerAttr(bytes));
  return wrap(LLVM::AddressOfOp::create(*this, global));
}

void DeviceBuilder::setResidentBlocks(int64_t count) {
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    getI32IntegerAttr(static_cast<int32_t>(count)));
}

void DeviceBuilder::awaitEarlierKernels() {
  NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::wait);
}

void DeviceBuilder::releaseLaterKernels() {
  NVVM::GriddepcontrolOp::create(*this,
                                 NVVM::GridDepActionKind::launch_dependents);
}

void DeviceBuilder::makeSpecific() {
  function->setAttr(kSpecificAttr, getUnitAttr());
}

Expr DeviceBuilder::isLastToArrive(Expr counter, Expr blocks, Expr flag) {
  // Through the barriers, one thread releases and acquires for all.
  synchronize();
  when(getThread() < 1, [&] {
    Exprs before = assemble("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;",
                            "=r,l,r", getI32Type(), {counter, blocks + -1});
    store(before[0], flag);
  });
  synchronize();
  return blocks + -2 < load(flag, getI32Type());
}

void DeviceBuilder::trapUnless(Expr condition) {
  branch(
      condition, [] { return Exprs(); },
      [&] { return assemble("trap;", "", {}, {}); });
}

Expr DeviceBuilder::at(Expr pointer, Expr bytes) {
  return emit<LLVM::GEPOp>(pointer.getType(), getI8Type(), Value(pointer),
                           ValueRange{bytes});
}

Expr DeviceBuilder::at(Expr pointer, Expr count, Expr bytes) {
  return at(pointer, count.convert(getI64Type()) * bytes.convert(getI64Type()));
}

Expr DeviceBuilder::load(Expr pointer, Type type) {
  return loadAligned(pointer, type, getBytes(type));
}

void DeviceBuilder::store(Expr value, Expr pointer) {
  storeAligned(value, pointer, getBytes(value.getType()));
}

Expr DeviceBuilder::loadAligned(Expr pointer, Type type, int64_t alignment) {
  return wrap(LLVM::LoadOp::create(*this, type, pointer, alignment));
}

void DeviceBuilder::storeAligned(Expr value, Expr pointer, int64_t alignment) {
  LLVM::StoreOp::create(*this, value, pointer, alignment);
}

void DeviceBuilder::copyAsync(Expr to, Expr from, Expr isInside) {
  Value size =
      isInside ? select(isInside, integer(kVectorBytes), integer(0)) : Value();
  NVVM::CpAsyncOp::create(*this, to, from, kVectorBytes,
                          NVVM::LoadCacheModifierKind::CG, size);
}

void DeviceBuilder::commitCopies() {
  NVVM::CpAsyncCommitGroupOp::create(*this);
}

void DeviceBuilder::waitForCopies(int64_t pending) {
  NVVM::CpAsyncWaitGroupOp::create(*this, pending);
}

void DeviceBuilder::synchronize() { gpu::BarrierOp::create(*this); }

/// The type in which NVVM gives four registers.
static Type getFour(Type type) {
  return LLVM::LLVMStructType::getLiteral(type.getContext(),
                                          {type, type, type, type});
}

static Exprs takeFour(DeviceBuilder &b, Value four) {
  return llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t position) {
    return b.emit<LLVM::ExtractValueOp>(four, position);
  });
}

Exprs DeviceBuilder::loadMatrices(Expr row, bool transposes) {
  return takeFour(*this,
                  NVVM::LdMatrixOp::create(
                      *this, getFour(getI32Type()), row,
                      /*num=*/4,
                      transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                      getAttr<NVVM::LdStMatrixShapeAttr>(8, 8),
                      NVVM::LdStMatrixEltType::B16));
}

Exprs DeviceBuilder::multiplyMatrices(Type type, ArrayRef<Expr> a,
                                      ArrayRef<Expr> b, ArrayRef<Expr> sums) {
  // NVVM takes pairs of f16 as vectors, and pairs of bf16 as words.
  auto toOperands = [&](ArrayRef<Expr> words) {
    return llvm::map_to_vector(words, [&](Expr word) -> Value {
      return type.isF16() ? toPair(word, type) : word;
    });
  };
  NVVM::MMATypes kind =
      type.isF16() ? NVVM::MMATypes::f16 : NVVM::MMATypes::bf16;
  SmallVector<Value> left = toOperands(a), right = toOperands(b);
  return takeFour(
      *this, NVVM::MmaOp::create(
                 *this, getFour(getF32Type()), left, right,
                 llvm::to_vector_of<Value>(sums), ArrayRef<int64_t>{16, 8, 16},
                 std::nullopt, std::nullopt, std::array{kind, kind},
                 std::array{NVVM::MMALayout::row, NVVM::MMALayout::col}));
}

Expr DeviceBuilder::exchange(Expr value, int64_t distance, Expr members) {
  return emit<NVVM::ShflOp>(value.getType(), members, value, integer(distance),
                            integer(kWarpSize - 1), NVVM::ShflKind::bfly,
                            UnitAttr());
}

Expr DeviceBuilder::sumLanes(Expr value) {
  for (int64_t distance = 1; distance < kWarpSize; distance *= 2)
    value = value + exchange(value, distance);
  return value;
}

void DeviceBuilder::synchronizeLanes(Expr members) {
  NVVM::SyncWarpOp::create(*this, Value(members));
}

Expr DeviceBuilder::ballot(Expr condition) {
  return emit<NVVM::VoteSyncOp>(getI32Type(), integer(-1), condition,
                                NVVM::VoteSyncKind::ballot);
}

Expr DeviceBuilder::decay(Expr x) {
  return assemble("ex2.approx.ftz.f32 $0, $1;", "=f,f", getF32Type(),
                  {x * real(std::numbers::log2e)}, /*isPure=*/true)[0];
}

Exprs DeviceBuilder::assemble(StringRef text, StringRef constraints,
                              TypeRange results, ArrayRef<Expr> operands,
                              bool isPure) {
  SmallVector<Type> types(results);
  if (types.size() > 1)
    types = {LLVM::LLVMStructType::getLiteral(getContext(), types)};
  std::string all = constraints.str();
  if (!isPure)
    all += all.empty() ? "~{memory}" : ",~{memory}";
  auto op = LLVM::InlineAsmOp::create(
      *this, types, llvm::to_vector_of<Value>(operands), text, all,
      /*has_side_effects=*/!isPure,
      /*is_align_stack=*/false, LLVM::TailCallKind::None,
      LLVM::AsmDialectAttr(), ArrayAttr());
  return llvm::map_to_vector(
      llvm::seq(std::ssize(results)), [&](int64_t position) {
        return results.size() == 1
                   ? wrap(op.getRes())
                   : emit<LLVM::ExtractValueOp>(op.getRes(), position);
      });
}

Expr DeviceBuilder::maskInto(Expr word, uint32_t mask, Expr rest, bool flips) {
  // NVVM has no op for this, and ptxas makes two instructions of an `and` and
  // an `or` with constants. The last number is the truth table.
  StringRef text = flips ? "lop3.b32 $0, $1, $2, $3, 0x6A;"
                         : "lop3.b32 $0, $1, $2, $3, 0xEA;";
  return assemble(text, "=r,r,n,r", getI32Type(),
                  {word, integer(static_cast<int32_t>(mask)), rest},
                  /*isPure=*/true)[0];
}

Expr DeviceBuilder::permute(Expr low, Expr high, Expr selector) {
  return emit<NVVM::PermuteOp>(getI32Type(), low, high, selector,
                               NVVM::PermuteMode::DEFAULT);
}
