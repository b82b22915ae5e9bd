# Everything that TableGen generates, as the one target HuskTableGen.
include_directories(${MLIR_INCLUDE_DIRS})
foreach(folder Dialect/Husk/IR Dialect/Husk/Transforms Conversion)
  file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${folder}")
endforeach()

set(LLVM_TARGET_DEFINITIONS Dialect/Husk/IR/HuskOps.td)
foreach(part "Dialect;dialect" "Enums;enum" "Types;typedef" "Attrs;attrdef" "Ops;op")
  list(POP_FRONT part file generator)
  mlir_tablegen(Dialect/Husk/IR/Husk${file}.h.inc -gen-${generator}-decls)
  mlir_tablegen(Dialect/Husk/IR/Husk${file}.cpp.inc -gen-${generator}-defs)
endforeach()

set(LLVM_TARGET_DEFINITIONS Dialect/Husk/IR/HuskInterfaces.td)
mlir_tablegen(Dialect/Husk/IR/HuskInterfaces.h.inc -gen-op-interface-decls)
mlir_tablegen(Dialect/Husk/IR/HuskInterfaces.cpp.inc -gen-op-interface-defs)

set(LLVM_TARGET_DEFINITIONS Dialect/Husk/Transforms/Passes.td)
mlir_tablegen(Dialect/Husk/Transforms/Passes.h.inc -gen-pass-decls -name HuskTransform)

set(LLVM_TARGET_DEFINITIONS Conversion/Passes.td)
mlir_tablegen(Conversion/Passes.h.inc -gen-pass-decls -name HuskConversion)

add_public_tablegen_target(HuskTableGen)

# docs/reference holds a copy of these, which tools/generated.py compares and renews.
set(LLVM_TARGET_DEFINITIONS Dialect/Husk/IR/HuskOps.td)
tablegen(MLIR dialect.md -gen-dialect-doc)
set(LLVM_TARGET_DEFINITIONS AllPasses.td)
tablegen(MLIR passes.md -gen-pass-doc)
add_custom_target(HuskReference ALL DEPENDS dialect.md passes.md)
