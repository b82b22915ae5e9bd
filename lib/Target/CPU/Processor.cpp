// The processor that kernels are generated for.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Target/CPU/Processor.h"
#include "Common/Backend.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/SubtargetFeature.h"

using namespace llvm;
using namespace husk;

Expected<std::unique_ptr<TargetMachine>>
husk::createTargetMachine(StringRef cpu) {
  initializeTargets();
  Triple triple(sys::getProcessTriple());
  if (cpu.contains(':')) {
    triple.setArchName(cpu.split(':').first);
    cpu = cpu.split(':').second;
  }
  std::string error;
  const Target *target = TargetRegistry::lookupTarget(triple, error);
  if (!target)
    return createStringError(error);

  SubtargetFeatures features;
  if (cpu == "native") {
    cpu = sys::getHostCPUName();
    for (const auto &[name, isPresent] : sys::getHostCPUFeatures())
      features.AddFeature(name, isPresent);
  }
  // LLVM would split vpdpwssd in two to shorten its chain. The kernels have
  // enough sums to hide that latency, and are limited by throughput.
  if (triple.isX86())
    features.AddFeature("fast-dpwssd");
  std::unique_ptr<MCSubtargetInfo> known(
      target->createMCSubtargetInfo(triple, "", ""));
  if (!known->isCPUStringValid(cpu))
    return createStringError("LLVM knows no " + triple.getArchName() +
                             " processor called '" + cpu + "'");
  return std::unique_ptr<TargetMachine>(target->createTargetMachine(
      triple, cpu, features.getString(), TargetOptions(), Reloc::PIC_,
      CodeModel::Small));
}

std::vector<std::string> husk::listFeatures(const TargetMachine &machine) {
  // LLVM's name, and after a colon Linux's if that is another.
  StringRef known =
      machine.getTargetTriple().isX86()
          ? "sse3:pni ssse3 sse4.1:sse4_1 sse4.2:sse4_2 sse4a popcnt lzcnt:abm "
            "movbe bmi:bmi1 bmi2 avx avx2 fma f16c gfni avxvnni:avx_vnni "
            "avx512f avx512bw avx512dq avx512vl avx512cd avx512vbmi "
            "avx512vbmi2:avx512_vbmi2 avx512vnni:avx512_vnni "
            "avx512bf16:avx512_bf16 avx512fp16:avx512_fp16 avx512ifma "
            "avx512bitalg:avx512_bitalg avx512vpopcntdq:avx512_vpopcntdq fma4 "
            "xop tbm"
      : machine.getTargetTriple().isAArch64()
          ? "dotprod:asimddp fullfp16:asimdhp bf16 i8mm sve sve2"
          : "";
  std::vector<std::string> features;
  for (StringRef names : split(known, ' ')) {
    auto [own, other] = names.split(':');
    if (!own.empty() &&
        machine.getMCSubtargetInfo()->checkFeatures("+" + own.str()))
      features.emplace_back(other.empty() ? own : other);
  }
  return features;
}

/// Each generation adds to the one before.
static VectorUnit describeX86(function_ref<bool(StringRef)> has) {
  VectorUnit unit;
  unit.convertsHalves = has("+f16c");
  unit.wordDot = {"llvm.x86.sse2.pmadd.wd"};
  if (has("+ssse3")) {
    unit.byteDot = {"llvm.x86.ssse3.pmadd.ub.sw.128"};
    unit.byteLookup = "llvm.x86.ssse3.pshuf.b.128";
  }
  if (has("+avx2")) {
    unit.lanes = 8;
    unit.wordDot = {"llvm.x86.avx2.pmadd.wd"};
    unit.byteDot = {"llvm.x86.avx2.pmadd.ub.sw"};
    unit.byteLookup = "llvm.x86.avx2.pshuf.b";
    unit.wordLookup = "llvm.x86.avx2.permd";
  }
  if (has("+avxvnni")) {
    unit.wordDot = {"llvm.x86.avx512.vpdpwssd.256", true};
    unit.byteDot = {"llvm.x86.avx512.vpdpbusd.256", true};
  }
  if (has("+avx512bw")) {
    unit.lanes = 16;
    unit.registers = 32;
    unit.wordDot = {"llvm.x86.avx512.pmaddw.d.512"};
    unit.byteDot = {"llvm.x86.avx512.pmaddubs.w.512"};
    unit.byteLookup = "llvm.x86.avx512.pshuf.b.512";
    unit.wordLookup = "llvm.x86.avx512.permvar.si.512";
  }
  if (has("+avx512bw,+avx512vnni")) {
    unit.wordDot = {"llvm.x86.avx512.vpdpwssd.512", true};
    unit.byteDot = {"llvm.x86.avx512.vpdpbusd.512", true};
  }
  return unit;
}

Expected<VectorUnit> husk::getVectorUnit(StringRef cpu) {
  Expected<std::unique_ptr<TargetMachine>> machine = createTargetMachine(cpu);
  if (!machine)
    return machine.takeError();
  auto has = [&](StringRef feature) {
    return (*machine)->getMCSubtargetInfo()->checkFeatures(feature);
  };
  if ((*machine)->getTargetTriple().isX86())
    return describeX86(has);
  if (!(*machine)->getTargetTriple().isAArch64())
    return VectorUnit();
  // Narrow codes are small enough to pass for signed bytes.
  return VectorUnit{
      .registers = 32,
      .wordDot = {},
      .byteDot = {has("+dotprod") ? "llvm.aarch64.neon.sdot" : "", true},
      .byteLookup = "llvm.aarch64.neon.tbl1",
      .wordLookup = "",
      .convertsHalves = true};
}
