# The fuzzers, under AddressSanitizer and UBSan. tests/README.md describes them.
#
#   make fuzz   each for FUZZ_SECONDS of processor time; fuzz-calls and fuzz-safetensors run one

FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(KEY_TARGETS)
FUZZ_BUILD = $(BUILD)-fuzz

fuzz_flags.calls = -max_len=400 -len_control=0 -entropic=0
fuzz_flags.safetensors = -max_len=1000 -dict=tests/fuzz/safetensors.dict
fuzz_seeds.safetensors = tests/fuzz/safetensors

.PHONY: fuzz fuzzers

fuzz: fuzz-calls fuzz-safetensors

# Tracing comparisons would slow the kernels many times over, and no input is compared as it is.
fuzzers: SANITIZED_FLAGS += -fno-sanitize-coverage=trace-cmp,stack-depth
fuzzers: sanitizers
	$(call configure_sanitized,$(FUZZ_BUILD),address undefined fuzzer-no-link,$(FUZZ_TARGETS)) \
	    -DHALFTILE_FUZZERS=ON
	cmake --build $(FUZZ_BUILD) --target fuzz_calls fuzz_safetensors

fuzz-%: fuzzers
	@mkdir -p $(FUZZ_BUILD)/corpus/$*
	tests/fuzz/run $(FUZZ_SECONDS) $(FUZZ_BUILD)/tests/fuzz/fuzz_$* $(fuzz_flags.$*) \
	    -artifact_prefix=$(FUZZ_BUILD)/ $(FUZZ_BUILD)/corpus/$* $(fuzz_seeds.$*)
