# A thin layer over CMake. Each goal installs the Debian packages that it lacks.
#
#   make          the library, in build/
#   make test     every test
#   make lint     formatting and static analysis
#   make format   rewrites the sources in the project's style
#
# The parts are in make/. CMAKE_FLAGS passes options to CMake.

BUILD ?= build
CMAKE_FLAGS ?=
JOBS := $(shell nproc)

# $(call configure,folder,options). CMake remembers options, so goals can share a folder.
configure = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(CMAKE_FLAGS) $(2)

.PHONY: all toolchain test lint format clean
.NOTPARALLEL: # goals share build folders; Ninja and CTest use the cores

all: toolchain
	$(call configure,$(BUILD))
	cmake --build $(BUILD)

toolchain:
	@tools/need gcc libc6-dev cmake ninja-build

clean:
	rm -rf build build-*/

include make/*.mk
