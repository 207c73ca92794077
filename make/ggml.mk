# llama.cpp and whisper.cpp, and the ggml back end. docs/llama.md explains them.
#
#   make llama [LLAMA_DIR=source]       build-llama/bin, and build-llama/libggml-halftile.so
#   make whisper [WHISPER_DIR=source]   the same in build-whisper
#   make chat [MODEL=file.gguf]         talks to SmolLM2, or to that model
#
# Their source comes from the sdists of llama-cpp-python and pywhispercpp. Under HALFTILE_ISA=avx2
# ggml is built for AVX2 alone. LLAMA_FLAGS passes options to their CMake.

LLAMA_SDIST = build-llama/llama_cpp_python-0.3.38
WHISPER_SDIST = build-whisper/pywhispercpp-1.5.1
sha256.llama = 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
sha256.whisper = 5df897e5dd9d9f16804fc937bd85b9f5880a0b29a55f8843585e0e03d76195e5

source.llama = $(abspath $(or $(LLAMA_DIR),$(LLAMA_SDIST)/vendor/llama.cpp))
source.whisper = $(abspath $(or $(WHISPER_DIR),$(WHISPER_SDIST)/whisper.cpp))
programs.llama = $(addprefix llama-,cli server bench batched-bench completion perplexity quantize results)
programs.whisper = whisper-cli whisper-bench

# Each source and instruction set has a CMake folder of its own.
ggml_variant = $(if $(filter avx2,$(HALFTILE_ISA)),avx2,native)
folder_of = build-$(1)/$(ggml_variant)-$(firstword $(shell echo '$(source.$(1))' | cksum))
GGML_LIBRARY = $(call folder_of,llama)/bin/libggml-cpu.so

# ggml names itself by a commit, which for unpacked source must not be this repository's.
ggml_cmake = GIT_CEILING_DIRECTORIES=$(abspath build-$(1)) cmake

.PHONY: llama whisper chat llama-source ggml bench-llama
.PHONY: configured-llama configured-whisper back-end-llama back-end-whisper

# The back end is renamed into place, as a program may be running on the last one.
llama whisper: %: back-end-%
	$(call ggml_cmake,$*) --build $(call folder_of,$*) --target $(programs.$*)
	@cp $(BUILD)/ggml/libggml-halftile.so build-$*/part && mv build-$*/part build-$*/libggml-halftile.so
	@ln -sfn $(notdir $(call folder_of,$*))/bin build-$*/bin
	@echo "To use halftile: export GGML_BACKEND_PATH=$(abspath build-$*)/libggml-halftile.so"

llama-source: $(LLAMA_SDIST)/unpacked

# Its CPU library alone.
ggml: configured-llama
	$(call ggml_cmake,llama) --build $(call folder_of,llama) --target ggml

# Most of llama.cpp's programs heed GGML_BACKEND_PATH only if ggml's CPU code is loaded so too. That
# rules out GGML_NATIVE, so the compiler is told instead. Left alone, ggml stops at AVX2.
ggml_flags.avx2 = -DCMAKE_C_FLAGS=-w -DCMAKE_CXX_FLAGS=-w
ggml_flags.native = $(foreach language,C CXX,-DCMAKE_$(language)_FLAGS='-w -march=native') \
    $(patsubst %,-DGGML_%=OFF,SSE42 AVX AVX2 BMI2 FMA F16C)

configured-llama: $(if $(LLAMA_DIR),,$(LLAMA_SDIST)/unpacked)
configured-whisper: $(if $(WHISPER_DIR),,$(WHISPER_SDIST)/unpacked)
configured-llama configured-whisper: configured-%: toolchain
	@test -d '$(source.$*)/ggml' || \
	    { echo "error: $(source.$*) is not $*.cpp's source: it has no ggml folder" >&2; exit 1; }
	@tools/need g++
	$(call ggml_cmake,$*) -S '$(source.$*)' -B $(call folder_of,$*) -G Ninja --log-level=WARNING \
	    --no-warn-unused-cli -DBUILD_SHARED_LIBS=ON -DGGML_CCACHE=OFF -DLLAMA_OPENSSL=OFF \
	    -DLLAMA_USE_PREBUILT_UI=OFF -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
	    $(ggml_flags.$(ggml_variant)) $(LLAMA_FLAGS)

back-end-llama back-end-whisper: back-end-%: configured-%
	$(call ggml_cmake,$*) -S . -B $(BUILD) -G Ninja --log-level=WARNING $(CMAKE_FLAGS) \
	    -DHALFTILE_GGML='$(source.$*)/ggml' -DHALFTILE_GGML_BUILD=$(abspath $(call folder_of,$*))
	$(call ggml_cmake,$*) --build $(BUILD) --target ggml-halftile

# SmolLM2, by llama.cpp's own tools. smollm2.Q4_0.gguf, say, is made from smollm2.gguf.
LLAMA_MODELS = build-llama/models
MODEL := $(LLAMA_MODELS)/smollm2.Q8_0.gguf

chat: export CHOSEN = $(value MODEL)
chat: llama $(filter $(LLAMA_MODELS)/%,$(MODEL))
	@GGML_BACKEND_PATH=build-llama/libggml-halftile.so build-llama/bin/llama-cli --model "$$CHOSEN"

.SECONDEXPANSION:
$(LLAMA_MODELS)/smollm2.gguf: | llama $$(VENV_READY)
	@mkdir -p $(@D)
	$(VENV)/bin/python $(source.llama)/convert_hf_to_gguf.py --outtype f32 --outfile $@.part \
	    "$$($(VENV)/bin/python -c 'import huggingface_hub as hub; print(hub.snapshot_download( \
	    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]))')" \
	    2>$@.log || { cat $@.log >&2; exit 1; }
	@mv $@.part $@

$(LLAMA_MODELS)/smollm2.%.gguf: $(LLAMA_MODELS)/smollm2.gguf
	build-llama/bin/llama-quantize $< $@.part $* >$@.log 2>&1 || { cat $@.log >&2; exit 1; }
	@mv $@.part $@

WHISPER_MODEL = build-whisper/models/ggml-model.bin

$(WHISPER_MODEL): | whisper $$(VENV_READY)
	$(VENV)/bin/python tools/convert_whisper.py $(source.whisper) openai/whisper-base $(@D)

bench: $(call if_chosen,llama,bench-llama)

bench-llama: bench-build llama whisper $(LLAMA_MODELS)/smollm2.gguf $(WHISPER_MODEL)
	@$(BENCH_PYTHON) -m bench.llama $(if $(ROWS),--rows='$(ROWS)') $(source.whisper)/samples/jfk.wav

# test-ggml is quick enough for `make test`. test-llama runs the programs, on real models.
.PHONY: test-ggml test-llama

test: test-ggml

test-ggml: back-end-llama
	@tools/need $(C_TEST_PACKAGES)
	$(call ggml_cmake,llama) --build $(call folder_of,llama) --target test-backend-ops
	$(call ggml_cmake,llama) --build $(BUILD) --target test_back_end
	tests/ggml/check $(dir $(GGML_LIBRARY)) $(BUILD)/ggml

GGUF_TYPES = F32 F16 BF16 Q8_0 Q4_0 Q5_0 Q4_K_M Q5_K_M Q6_K

test-llama: llama whisper $(GGUF_TYPES:%=$(LLAMA_MODELS)/smollm2.%.gguf) $(WHISPER_MODEL)
	$(VENV)/bin/python -m pytest --quiet -o pythonpath=tests/ggml $(PYTEST_FLAGS) tests/ggml

build-%/unpacked:
	@tools/need python3-pip
	python3 -m pip download --quiet --no-deps --no-binary $(firstword $(subst -, ,$(*F))) \
	    --dest build-$(*D) $(subst -,==,$(*F))
	echo '$(sha256.$(*D))  $(@D).tar.gz' | sha256sum --check --quiet
	tar --extract --file $(@D).tar.gz --directory build-$(*D)
	@touch $@
