// The names in the container of a .husk file. See docs/files.md.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SUPPORT_PROGRAMFORMAT_H
#define HUSK_SUPPORT_PROGRAMFORMAT_H

namespace husk::format {

/// The newest. Every older one is read too.
inline constexpr int kVersion = 2;
/// In the metadata. The checksum is the manifest's CRC-32.
inline constexpr const char *kVersionKey = "husk.program",
                            *kChecksumKey = "husk.checksum";
/// Tensors of bytes.
inline constexpr const char *kManifest = "husk.manifest", *kCode = "husk.code.";
/// The tensors whose names start so are verified at every load.
inline constexpr const char *kAlwaysVerified = "husk.";

} // namespace husk::format

#endif // HUSK_SUPPORT_PROGRAMFORMAT_H
