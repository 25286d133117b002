# The wheels. conda-forge has each Python for both processors, and compilers for an old glibc.
WHEEL_PYTHONS ?= 3.10 3.11 3.12 3.13 3.14
GLIBC := 2.28
CONDA := $(CURDIR)/build/conda
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
WHEEL_TOOLS := $(CONDA)/wheel-tools
SDIST := build/sdist
WHEELS := $(foreach python,$(WHEEL_PYTHONS),wheel-$(python)-x86_64 wheel-$(python)-aarch64)

.PHONY: wheels test-wheels $(WHEELS) $(SDIST)
.PRECIOUS: $(CONDA)/%-x86_64/.created $(CONDA)/%-aarch64/.created

wheels: $(WHEELS)

test-wheels: wheels $(VENV)/.dev $(VENV)/.core
	WHEEL_PYTHONS="$(WHEEL_PYTHONS)" $(BIN)/python -m pytest tests/project/wheels.py $(ARGS)

# From the sdist, so that nothing left in this folder gets into a wheel.
$(SDIST): $(WHEEL_TOOLS)/.created
	rm -rf $@ *.egg-info
	$(WHEEL_TOOLS)/bin/python -m build --quiet --sdist --outdir $@

# The x86-64 Python runs both builds, with the headers of the one that the wheel is for.
# Without builtin.specs, the compiler would put its own folder on the module's search path.
$(WHEELS): python = $(word 2,$(subst -, ,$@))
$(WHEELS): arch = $(word 3,$(subst -, ,$@))
$(WHEELS): gcc = $(WHEEL_TOOLS)/bin/$(arch)-conda-linux-gnu-gcc -specs=builtin.specs
.SECONDEXPANSION:
$(WHEELS): wheel-%: $(SDIST) $(CONDA)/%/.created $(CONDA)/$$(python)-x86_64/.created
	rm -rf build/$@ dist/*-cp$(subst .,,$(python))-manylinux*_$(arch).whl
	CC="$(gcc)" LDSHARED="$(gcc) -shared" LDFLAGS= CPPFLAGS= \
	CFLAGS="-DNDEBUG -fwrapv -I$(CONDA)/$*/include/python$(python)" \
	_PYTHON_HOST_PLATFORM=linux-$(arch) \
	SETUPTOOLS_EXT_SUFFIX=.cpython-$(subst .,,$(python))-$(arch)-linux-gnu.so \
		$(CONDA)/$(python)-x86_64/bin/python -m pip wheel --quiet --no-deps --no-cache-dir \
		--no-build-isolation --wheel-dir build/$@ $(SDIST)/*.tar.gz
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair --wheel-dir dist build/$@/*.whl

$(WHEEL_TOOLS)/.created: .ci/wheels.mk
	$(CONDA_CREATE) --prefix $(@D) python=3.13 pip gcc_impl_linux-64=14 gcc_impl_linux-aarch64=14 \
		sysroot_linux-64=$(GLIBC) sysroot_linux-aarch64=$(GLIBC)
	$(@D)/bin/python -m pip install --quiet "auditwheel>=6.8,<7" "build>=1.4" patchelf
	@touch $@

$(CONDA)/%-x86_64/.created:
	$(CONDA_CREATE) --prefix $(@D) python=$* pip setuptools
	@touch $@

$(CONDA)/%-aarch64/.created:
	$(CONDA_CREATE) --prefix $(@D) --platform linux-aarch64 python=$*
	cp .ci/emulated-python $(@D)/bin
	@touch $@
