# The C examples.
#
#   make run   a ViT-sized encoder block through every IPU kernel, offline
#   make vit   classifies a photograph: IMAGE=photo.jpg WEIGHTS=f16|bf16|fp8 MATH=default|strict|fast

BLOCK_PACKAGES = pkgconf libjansson-dev
EXAMPLE_PACKAGES = $(BLOCK_PACKAGES) libvips-dev

DOWNLOADS ?= $(BUILD)/downloads
VIT_URL ?= https://huggingface.co/google/vit-base-patch16-224/resolve/main
VIT_FOLDER = $(DOWNLOADS)/vit-base-patch16-224
VIT_FILES = $(addprefix $(VIT_FOLDER)/,config.json preprocessor_config.json model.safetensors)
DEFAULT_IMAGE = $(DOWNLOADS)/chelsea.png

# Not ?=, since names as common as these may be in the environment for other reasons.
IMAGE := $(DEFAULT_IMAGE)
WEIGHTS = f16
MATH = default

sha256.config.json = abdf73cc4ce79495a83f32a8c9265daa7a1363f5a3efa4704c88a6e7f45ad19d
sha256.preprocessor_config.json = 90d1ae427c27d2b9dcb01f6a62ba96aa67aac2de1697c59cd212055b5035c4a2
sha256.model.safetensors = 1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d

.PHONY: examples run vit vit-files test-examples

test: test-examples
test-examples: run

# $(call build_examples,packages,programs)
define build_examples
@tools/need $(1)
@$(call configure,$(BUILD),-DHALFTILE_EXAMPLES=ON) >/dev/null
@cmake --build $(BUILD) --target $(2)
endef

examples: toolchain
	$(call build_examples,$(EXAMPLE_PACKAGES),block vit)

run: toolchain
	$(call build_examples,$(BLOCK_PACKAGES),block)
	@$(BUILD)/examples/block

# The photograph's name goes by the environment, so that the shell takes it as it is.
vit: export PHOTO = $(value IMAGE)
vit: examples vit-files $(filter $(DEFAULT_IMAGE),$(IMAGE))
	@$(BUILD)/examples/vit --weights '$(WEIGHTS)' --math '$(MATH)' -- $(VIT_FOLDER) "$$PHOTO"

vit-files: $(VIT_FILES)

# A file gets its name only once it is whole.
$(VIT_FILES):
	@tools/need curl ca-certificates
	@echo "Downloading $(VIT_URL)/$(@F)"
	@curl --fail --location --retry 3 --no-progress-meter --create-dirs --output $@.part \
	    $(VIT_URL)/$(@F) || { rm -f $@.part; exit 1; }
	@echo '$(sha256.$(@F))  $@.part' | sha256sum --check --status || \
	    { rm $@.part; echo "error: $(@F) arrived damaged: its SHA-256 is wrong" >&2; exit 1; }
	@mv $@.part $@

$(DEFAULT_IMAGE):
	@tools/need python3-pip
	@echo "Taking $(@F) from the scikit-image package"
	@rm -rf $@.part
	@python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
	    --dest $@.part scikit-image==0.26.0
	@python3 -m zipfile --extract $@.part/*.whl $@.part
	@mv $@.part/skimage/data/$(@F) $@ && rm -rf $@.part
