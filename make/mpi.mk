# halftile_mpi.
#
#   make mpi   the library and its example, in build/mpi/

.PHONY: mpi test-mpi bench-mpi

test: test-mpi
bench: $(call if_chosen,mpi,bench-mpi)

mpi: toolchain
	@tools/need libopenmpi-dev openmpi-bin pkgconf
	@$(call configure,$(BUILD),-DHALFTILE_MPI=ON) >/dev/null
	@cmake --build $(BUILD) --target halftile_static mpi/all

test-mpi: mpi
	ctest --test-dir $(BUILD)/mpi --output-on-failure --no-tests=error

bench-mpi: mpi
	@tools/need python3
	@mpi/run-local 2 $(BUILD)/mpi/mpi_bench "$$(python3 -c 'import bench.page as p; print(p.cpu_name())')" \
	    >$(BUILD)/mpi/bench.md
	@python3 -m bench.page mpi <$(BUILD)/mpi/bench.md
