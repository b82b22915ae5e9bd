# lit gives this file `config` and `lit_config`. CMakeLists.txt has the command line.
# ruff: noqa: F821

import os
import platform

import lit.formats

build = lit_config.params.get("build", os.path.join(os.path.dirname(__file__), "../.build/dev"))
llvm_tools = lit_config.params.get("llvm_tools", "/usr/lib/llvm-22/bin")

config.name = "Husk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["python", "unit"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(build, "test")
config.environment["PATH"] = os.pathsep.join([f"{build}/bin", llvm_tools, os.environ["PATH"]])
config.available_features.add(platform.machine())

plugin = os.path.join(build, "bin", "HuskPlugin.so")
config.substitutions.append(("%plugin", plugin))
if os.path.exists(plugin):
    config.available_features.add("plugin")

if python := lit_config.params.get("python"):
    config.substitutions.append(("%python", python))
    config.available_features.add("python")
    config.environment["HUSK_LLVM_DIR"] = os.path.dirname(llvm_tools)
    config.environment["HUSK_CACHE_MB"] = "0"
    for name in ("HOME", "PYTHONPYCACHEPREFIX"):
        if name in os.environ:
            config.environment[name] = os.environ[name]
