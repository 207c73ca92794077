# Tests and checks of the C library.

C_FILES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cpp')

.PHONY: lint-format format-c

lint: lint-format
format: format-c

lint-format:
	@tools/need git clang-format
	@clang-format --dry-run --Werror $(C_FILES)

format-c:
	@tools/need git clang-format
	@clang-format -i $(C_FILES)
