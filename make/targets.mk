# The C tests on the instruction sets that this CPU lacks. docs/targets.md describes them.
#
#   make test-arm      as a Cortex-A72 and as the newest Arm, under qemu
#   make test-old-x86  the library as built here, as a Nehalem and as a Haswell, under qemu;
#                      a CPU that has only AVX2 has stood in for the second already
#   make test-model    avx512_bf16, and any other x86 target that this CPU lacks, on the model
#
# With BRIEF=1, kernels that other goals test in full get fewer tests here.

MACHINE := $(shell uname -m)
X86_TARGETS = avx2 avx_vnni avx512 avx512_vnni avx512_bf16

# Less the system features that qemu would warn about.
HASWELL = Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid

# The other x86 targets differ from avx2 and avx512_bf16 in their primitives, and above all in how
# they multiply integers.
INTEGER_TESTS = vocabulary|same_bits|low_bit$$|slices|fast_products|row_bound|attention_guard

# Slow tests of error bounds, on kernels that other tests run too.
NUMERICAL_TESTS = row_bound slices \
    $(addprefix attention_,accuracy edges guard independence low_bias sequences)

emulate = tests/simd/emulate
# $(call emulate_again,folder), where the kernels have run in full on another processor. What is left
# to find is an instruction that this one lacks, or a primitive that differs.
emulate_again = $(if $(BRIEF),rm -rf $(1)/brief && mkdir $(1)/brief && cp -al $(1)/tests $(1)/brief && \
    rm $(NUMERICAL_TESTS:%=$(1)/brief/tests/test_%) && $(emulate) $(1)/brief,$(emulate) $(1))
native_targets = $(shell env -u HALFTILE_ISA $(BUILD)/tests/simd/test_vocabulary moves 2>&1 | \
    awk '/^Target/ { print $$2 }')
is_avx2_only = $(filter avx2,$(lastword $(native_targets)))
modelled_targets = $(sort avx512_bf16 $(filter-out $(native_targets),$(X86_TARGETS)))
# Where the CPU has the target, only the model itself is left to test.
fully_modelled = $(filter-out $(if $(BRIEF),$(native_targets)),avx512_bf16)

.PHONY: test-arm test-old-x86 test-model arm-tools arm-tests

test-old-x86: export HALFTILE_TEST_EFFORT ?= 3
test-arm: export HALFTILE_TEST_EFFORT ?= 5
test-model: export HALFTILE_TEST_EFFORT ?= 25

ifeq ($(MACHINE),x86_64)
test: test-model test-old-x86 test-arm
ARM_BUILD = $(BUILD)-arm
arm-tools: toolchain
	@tools/need gcc-aarch64-linux-gnu libc6-dev-arm64-cross $(addsuffix :arm64,$(C_TEST_PACKAGES))
arm-tests: arm-tools
	$(call configure,$(ARM_BUILD),-DHALFTILE_TESTS=ON --toolchain cmake/aarch64-linux-gnu.cmake)
	cmake --build $(ARM_BUILD)
else ifeq ($(MACHINE),aarch64)
test: test-arm
ARM_BUILD = $(BUILD)
arm-tests: built-tests
endif

# On Arm the portable target has none of SSE2's instructions, as on any other processor.
test-arm: arm-tests
	@tools/need qemu-user
	$(emulate) $(ARM_BUILD) aarch64 cortex-a72 'portable neon'
	$(call emulate_again,$(ARM_BUILD)) aarch64 cortex-a72 'portable neon' portable
	$(emulate) $(ARM_BUILD) aarch64 max 'portable neon neon_bf16'

# Without XSAVE the operating system cannot save AVX's registers, so they must not be used.
test-old-x86: built-tests
	@tools/need qemu-user
	$(call emulate_again,$(BUILD)) x86_64 Nehalem 'portable'
	$(if $(is_avx2_only),,$(call emulate_again,$(BUILD)) x86_64 $(HASWELL) 'portable avx2')
	test "$$(qemu-x86_64 -cpu $(HASWELL),-xsave $(BUILD)/tests/simd/test_vocabulary moves 2>&1 | \
	    grep -c '^Target')" = 1

test-model: built-tests
	$(call configure,$(BUILD)-model,-DHALFTILE_TESTS=ON -DHALFTILE_MODELLED=ON \
	    -DHALFTILE_TARGETS='$(subst $() ,;,$(modelled_targets))')
	cmake --build $(BUILD)-model
	$(if $(fully_modelled),HALFTILE_ISA=avx512_bf16 $(call run_c_tests,$(BUILD)-model))
	for target in $(filter-out $(fully_modelled),$(modelled_targets)); do HALFTILE_ISA=$$target \
	    ctest --test-dir $(BUILD)-model/tests --parallel $(JOBS) --output-on-failure \
	    --no-tests=error --tests-regex '$(INTEGER_TESTS)' && echo "Target $$target ran modelled" \
	    || exit; done
