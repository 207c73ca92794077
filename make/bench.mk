# The benchmark. docs/performance.md explains it.
#
#   make bench [ONLY=family] [ROWS=pattern] [PEERS=names] [SEED=number [COUNT=cases]] [RECORD=1]
#              [ROUND=seconds]
#   make bench ONLY=many-cores [ROWS=pattern] [THREADS=count]
#   make crossovers [ROWS=pattern]
#
# BENCH_VENV names an environment to use in place of .venv-bench. Another program joins with
# `bench: $(call if_chosen,family,goal)`; it depends on bench-build and runs as $(BENCH_PYTHON).

BENCH_VENV ?= .venv-bench
BENCH_BUILD ?= build-bench
BENCH_PYTHON = PYTHONPATH=$(BENCH_BUILD)/site GGML_LIBRARY=$(GGML_LIBRARY) $(BENCH_VENV)/bin/python
export RECORD

comma := ,
chosen = $(subst $(comma), ,$(ONLY))
# The goal, if ONLY names the family or nothing narrows the run.
if_chosen = $(if $(ONLY)$(ROWS)$(PEERS)$(SEED),$(if $(filter $(1),$(chosen)),$(2)),$(2))
OTHER_FAMILIES = llama many-cores models mpi weights
kernel_families = $(filter-out $(OTHER_FAMILIES),$(chosen))

.PHONY: bench bench-build bench-kernels bench-many-cores crossovers lint-bench

lint: lint-bench

bench: $(if $(ONLY),$(if $(kernel_families),bench-kernels),bench-kernels)

bench-kernels: bench-build ggml
	@$(BENCH_PYTHON) -m bench $(addprefix --only=,$(kernel_families)) $(if $(ROWS),--rows='$(ROWS)') \
	    $(if $(PEERS),--peers=$(PEERS)) $(if $(SEED),--seed=$(SEED)) $(if $(COUNT),--count=$(COUNT)) \
	    $(addprefix --seconds=,$(ROUND))

bench: $(call if_chosen,many-cores,bench-many-cores)

bench-many-cores: bench-build
	@$(BENCH_PYTHON) -m bench.many_cores $(if $(ROWS),--rows='$(ROWS)') $(addprefix --threads=,$(THREADS))

crossovers: bench-build
	@$(BENCH_PYTHON) -m bench.crossovers $(if $(ROWS),--rows='$(ROWS)')

# The package, with the stopwatch and the limits linked into its extension.
bench-build: toolchain $(filter .venv-bench/installed,$(BENCH_VENV)/installed)
	@tools/need espeak-ng
	@$(call configure,$(BENCH_BUILD),-DHALFTILE_PYTHON=ON -DHALFTILE_BENCH=ON \
	    -DPython_EXECUTABLE=$(abspath $(BENCH_VENV))/bin/python) >/dev/null
	@cmake --build $(BENCH_BUILD) --target _native
	@rm -rf $(BENCH_BUILD)/site && mkdir $(BENCH_BUILD)/site
	@cp -rp python/halftile $(BENCH_BUILD)/site
	@cp $(BENCH_BUILD)/python/_native.abi3.so $(BENCH_BUILD)/site/halftile

.SECONDEXPANSION:
lint-bench: $$(VENV_READY)
	$(VENV)/bin/mypy --config-file bench/mypy.ini bench

.venv-bench/installed: bench/requirements.txt
	@tools/need python3-dev python3-venv
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	@touch $@
