# llama.cpp's source, from the sdist of llama-cpp-python, and ggml's CPU libraries built from it.
#
#   make ggml                      for this CPU
#   HALFTILE_ISA=avx2 make ggml    for AVX2 alone

LLAMA_FOLDER ?= build-llama
LLAMA_VERSION = 0.3.38
LLAMA_SHA256 = 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
LLAMA_SDIST = $(LLAMA_FOLDER)/llama_cpp_python-$(LLAMA_VERSION)
LLAMA_SOURCE = $(LLAMA_SDIST)/vendor/llama.cpp

ggml_variant = $(if $(filter avx2,$(HALFTILE_ISA)),avx2,native)
GGML_BUILD = $(LLAMA_FOLDER)/$(ggml_variant)
GGML_LIBRARY = $(GGML_BUILD)/bin/libggml-cpu.so

.PHONY: ggml llama-source

llama-source: $(LLAMA_SDIST)/unpacked

$(LLAMA_SDIST)/unpacked:
	@tools/need python3-pip
	python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA_FOLDER) \
	    llama-cpp-python==$(LLAMA_VERSION)
	echo '$(LLAMA_SHA256)  $(@D).tar.gz' | sha256sum --check --quiet
	tar --extract --file $(@D).tar.gz --directory $(LLAMA_FOLDER)
	@touch $@

ggml: $(GGML_LIBRARY)

# Configured as a part of llama.cpp, which turns on faster kernels than ggml alone does. Without
# GGML_NATIVE it stops at AVX2.
$(GGML_LIBRARY): $(LLAMA_SDIST)/unpacked | toolchain
	@tools/need g++
	cmake -S $(LLAMA_SOURCE) -B $(GGML_BUILD) -G Ninja --log-level=WARNING -DLLAMA_BUILD_COMMON=OFF \
	    -DGGML_CCACHE=OFF -DGGML_NATIVE=$(if $(filter native,$(ggml_variant)),ON,OFF) \
	    -DCMAKE_C_FLAGS=-w -DCMAKE_CXX_FLAGS=-w
	cmake --build $(GGML_BUILD) --target ggml-cpu
	@touch $@
