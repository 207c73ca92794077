# halftile_mpi.
#
#   make mpi   the library and its example, in build/mpi/

.PHONY: mpi test-mpi test-mpi-asan bench-mpi

MPI_PACKAGES = libopenmpi-dev openmpi-bin pkgconf

test: test-mpi
test-asan: test-mpi-asan
bench: $(call if_chosen,mpi,bench-mpi)

mpi: toolchain
	@tools/need $(MPI_PACKAGES)
	@$(call configure,$(BUILD),-DHALFTILE_MPI=ON) >/dev/null
	@cmake --build $(BUILD) --target halftile_static mpi/all

test-mpi: mpi
	ctest --test-dir $(BUILD)/mpi --output-on-failure --no-tests=error

test-mpi-asan: export LSAN_OPTIONS = suppressions=mpi/tests/leaks.supp:print_suppressions=0
test-mpi-asan: sanitizers
	@tools/need $(MPI_PACKAGES)
	$(call configure_sanitized,$(BUILD)-asan,address undefined,$(KEY_TARGETS)) -DHALFTILE_MPI=ON
	cmake --build $(BUILD)-asan --target mpi_tests
	mpi/run-local 3 $(BUILD)-asan/mpi/mpi_tests

bench-mpi: mpi
	@tools/need python3
	@mpi/run-local 2 $(BUILD)/mpi/mpi_bench "$$(python3 -c 'import bench.page as p; print(p.cpu_name())')" \
	    >$(BUILD)/mpi/bench.md
	@python3 -m bench.page mpi <$(BUILD)/mpi/bench.md
