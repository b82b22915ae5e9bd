# The readers that flatc generates, as the target HuskSchema.
find_program(HUSK_FLATC flatc REQUIRED)

file(GLOB schemas CONFIGURE_DEPENDS *.fbs)
set(headers Boundary.h Executable.h Husk.h Husk_bfbs.h Manifest.h Types.h Weights.h)
add_custom_command(OUTPUT ${headers} DEPENDS ${schemas} VERBATIM
  COMMAND "${HUSK_FLATC}" --cpp --scoped-enums --gen-object-api --gen-compare
    --filename-suffix "" --include-prefix husk/Schema ${schemas}
  COMMAND "${HUSK_FLATC}" --binary --schema --cpp --bfbs-gen-embed --filename-suffix ""
    "${CMAKE_CURRENT_SOURCE_DIR}/Husk.fbs")
add_custom_target(HuskSchema DEPENDS ${headers})
