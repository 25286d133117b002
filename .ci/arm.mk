# The C core on an emulated Arm processor, built with Debian's cross-compiler.
ARM := build/arm
ARM_VERSION := 3.11
ARM_PYTHON := $(CONDA)/$(ARM_VERSION)-aarch64
ARM_CC := aarch64-linux-gnu-gcc -std=c11 -O2 -Wall -Wextra -Werror -pthread
SHM := channels/_native/shm
# qemu can crash after a fork, and ignores `ulimit -v`. The last test is too slow there.
EMULABLE := not fork and not cannot_be_mapped and not pickle_loads_what_it_writes

.PHONY: test-arm $(ARM)/lib

# Atomics are loops of exclusive loads and stores on the first processor, and single instructions
# on the second. Some Arm servers have pages of 64 KiB.
test-arm: $(ARM)/stress $(ARM)/copying $(ARM)/lib $(ARM)/packages/.installed
ifeq ($(ARGS),)
	set -e; for machine in "-cpu cortex-a53" "-cpu neoverse-n1" "-cpu neoverse-n1 -p 65536"; do \
		qemu-aarch64 -L /usr/aarch64-linux-gnu $$machine $(ARM)/stress 20000 1; \
		qemu-aarch64 -L /usr/aarch64-linux-gnu $$machine $(ARM)/copying; \
	done
endif
	PYTHONPATH=$(CURDIR)/$(ARM)/lib:$(CURDIR)/$(ARM)/packages $(ARM_PYTHON)/bin/emulated-python \
		-m pytest $(or $(ARGS),@tests/arm.txt -k "$(EMULABLE)")

$(ARM)/stress: tests/native/stress.c $(CORE)
	@mkdir -p $(@D)
	$(ARM_CC) -I$(SHM) -o $@ $< $(SHM)/*.c

$(ARM)/copying: tests/native/copying.c $(CORE)
	@mkdir -p $(@D)
	$(ARM_CC) -I$(SHM) -o $@ $< $(SHM)/copy.c -DCHUNK_BYTES=256u -DLINGER_NS=500000u \
		-DEMULATED -Wno-maybe-uninitialized -fno-builtin-memcpy \
		-Wl,--wrap=pthread_create,--wrap=sched_getaffinity,--wrap=memcpy

$(ARM)/_core.so: $(CORE) $(ARM_PYTHON)/.created
	@mkdir -p $(@D)
	$(ARM_CC) -fPIC -fvisibility=hidden -shared -o $@ channels/_native/*/*.c \
		-I$(ARM_PYTHON)/include/python$(ARM_VERSION)

$(ARM)/lib: $(ARM)/_core.so
	rm -rf $@ && mkdir -p $@/tensorwire
	cp -a channels dag $@/tensorwire
	cp $< $@/tensorwire/channels/_native

# Without Ray, which starts programs of its own that would not be emulated.
$(ARM)/packages/.installed: $(CONDA)/$(ARM_VERSION)-x86_64/.created
	rm -rf $(@D)
	$(CONDA)/$(ARM_VERSION)-x86_64/bin/python -m pip install --quiet --target $(@D) \
		--only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		hypothesis msgpack numpy pytest pytest-timeout
	@touch $@
