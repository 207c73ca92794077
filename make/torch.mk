# halftile.torch: its rows of the benchmark, and its example. Its tests are part of test-python.
#
#   make digits   trains in f32 and in bf16, and plots the losses in build/digits.png

.PHONY: bench-models bench-weights digits

bench: $(call if_chosen,models,bench-models)

bench-models: bench-build llama $(LLAMA_MODELS)/smollm2.gguf
	@$(BENCH_PYTHON) -m bench.models $(if $(ROWS),--rows='$(ROWS)')

bench: $(call if_chosen,weights,bench-weights)

bench-weights: bench-build
	@$(BENCH_PYTHON) -m bench.weights $(addprefix --rows=,$(ROWS))

digits: python-install
	$(RUN_PYTHON) examples/digits.py $(BUILD)/digits.png
