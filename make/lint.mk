# Formatting and static analysis of C and shell.

PROJECT_FILES = git ls-files --cached --others --exclude-standard
C_FILES = $(shell $(PROJECT_FILES) '*.c' '*.h')

.PHONY: lint-tools lint-format lint-includes lint-shell lint-tidy format-c

lint: lint-format lint-includes lint-shell lint-tidy
format: format-c

lint-tools: toolchain
	@tools/need git clang-format shellcheck clang clang-tidy libomp-dev
	@tools/need $(C_TEST_PACKAGES) $(EXAMPLE_PACKAGES) $(MPI_PACKAGES)
ifeq ($(shell uname -m),x86_64)
	@tools/need gcc-aarch64-linux-gnu libc6-dev-arm64-cross
endif

lint-format: lint-tools
	@clang-format --dry-run --Werror $(C_FILES)

format-c:
	@tools/need git clang-format
	@clang-format -i $(C_FILES)

lint-includes:
	tools/check-includes

lint-shell: lint-tools
	git grep --untracked -lE '^#!.*\b(ba)?sh$$' | xargs shellcheck

# $(call tidy,folder,CMake options,pattern of files)
define tidy
$(call configure,$(BUILD)-tidy/$(1),-DCMAKE_C_COMPILER=clang $(2)) >/dev/null
@run-clang-tidy -quiet -j $(JOBS) -p $(BUILD)-tidy/$(1) '$(3)' >$(BUILD)-tidy/report 2>&1 || \
    { grep -Ev '^clang-tidy|generated\.$$' $(BUILD)-tidy/report; exit 1; }
endef

# Kernels are analysed for one target, and the other targets through the test of their primitives.
# The extension needs the headers of Python and NumPy, from the environment that python.mk makes.
.SECONDEXPANSION:
lint-tidy: lint-tools $$(VENV_READY) llama-source
	$(call tidy,c,-DHALFTILE_TARGETS='avx512_bf16;neon' -DHALFTILE_GGML=$(source.llama)/ggml \
	    $(foreach part,TESTS EXAMPLES BENCH MPI,-DHALFTILE_$(part)=ON),.)
	$(call tidy,python,-DHALFTILE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python,/python/src/)
	$(call tidy,simd,-DHALFTILE_TESTS=ON,/primitives.c)
ifeq ($(shell uname -m),x86_64)
	$(call tidy,arm,-DHALFTILE_TESTS=ON --toolchain cmake/aarch64-linux-gnu.cmake,/primitives.c)
	$(call tidy,model,-DHALFTILE_TESTS=ON -DHALFTILE_MODELLED=ON -DHALFTILE_TARGETS=avx512_bf16,/primitives.c)
endif
