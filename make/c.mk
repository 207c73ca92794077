# The C library's tests. tests/README.md describes them.
#
#   make test-c        the suite, on every instruction set that this CPU runs
#   make test-huge     tensors past 2^31 elements: minutes, and 9 GB of memory
#   make test-package  the installed package, as C and C++ programs use it
#   make test-asan     the suite under AddressSanitizer and UBSan, built by clang
#   make test-tsan     the tests of threads under ThreadSanitizer, built by clang

C_TEST_PACKAGES = libcmocka-dev libjansson-dev

# Between them these hold every line of the kernels. The other targets differ from them in a few
# primitives, and compiling is most of what a check costs, so the widest is left out where it
# could not run.
KEY_TARGETS := portable;avx2;$(if $(shell grep -s -m1 avx512_bf16 /proc/cpuinfo),avx512_bf16;)neon

# $(call run_c_tests,folder,ctest options). It ends by saying how each target ran.
define run_c_tests
ctest --test-dir $(1)/tests --parallel $(JOBS) --output-on-failure --no-tests=error $(2)
@grep '^Target' $(1)/tests/Testing/Temporary/LastTest.log | sort -u
endef

# Sanitizers take minutes over a kernel that is inlined and unrolled in full, so neither is forced.
SANITIZED_FLAGS = -gline-tables-only -fno-sanitize-recover=all \
    -Dalways_inline=unused "-D_Pragma(x)=" -Wno-builtin-macro-redefined

# $(call configure_sanitized,folder,sanitizers,targets)
configure_sanitized = $(call configure,$(1),-DCMAKE_C_COMPILER=clang -DHALFTILE_TESTS=ON \
    -DCMAKE_C_FLAGS='$(addprefix -fsanitize=,$(2)) $(SANITIZED_FLAGS)' \
    -DHALFTILE_TARGETS='$(3)')

.PHONY: built-tests test-c test-huge test-package
.PHONY: sanitizers built-asan built-tsan test-asan test-tsan

test: test-c test-package

built-tests: toolchain
	@tools/need $(C_TEST_PACKAGES)
	$(call configure,$(BUILD),-DHALFTILE_TESTS=ON)
	cmake --build $(BUILD)

test-c: built-tests
	$(call run_c_tests,$(BUILD))
	$(BUILD)/tests/huge 'cheap*'

test-huge: built-tests
	$(BUILD)/tests/huge

test-package: all
	@tools/need g++ pkgconf
	tests/package/check $(BUILD)

sanitizers: toolchain
	@tools/need $(C_TEST_PACKAGES) clang libclang-rt-dev llvm

built-asan: sanitizers
	$(call configure_sanitized,$(BUILD)-asan,address undefined,$(KEY_TARGETS)) -DHALFTILE_FUZZERS=ON
	cmake --build $(BUILD)-asan

# Threads are run by code that all targets share, so one target is enough.
built-tsan: sanitizers
	$(call configure_sanitized,$(BUILD)-tsan,thread,avx2;neon)
	cmake --build $(BUILD)-tsan --target test_threads test_allocator

test-asan test-tsan: export HALFTILE_TEST_EFFORT ?= 30

test-asan: built-asan
	$(call run_c_tests,$(BUILD)-asan)

test-tsan: built-tsan
	$(call run_c_tests,$(BUILD)-tsan,--tests-regex 'threads|allocator')
