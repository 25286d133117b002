"""How the C core gets a large frame into a block: with several threads, or by a loan."""

import ctypes
import mmap
import random
import resource
import signal
import subprocess
import sys

import pytest

from tensorwire.channels._native import _core
from tests.native.rig import BLOCK, DEADLINE, MB, Ring
from tests.support.faults import in_a_child


def send_an_unreadable_last_page():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    frame = mmap.mmap(-1, 32 * MB)
    last = ctypes.byref(ctypes.c_char.from_buffer(frame), len(frame) - mmap.PAGESIZE)
    ctypes.CDLL(None).mprotect(last, 1, 0)
    Ring().writer.send([frame])


def test_a_crash_in_another_threads_share_leaves_a_traceback():
    code = f"from {__name__} import send_an_unreadable_last_page as f; f()"
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == -signal.SIGSEGV
    assert "in send_an_unreadable_last_page" in done.stderr


def lend(ring, byte):
    loan = memoryview(ring.arenas[0].lend(MB))
    loan[:] = bytes([byte]) * MB
    return loan


@pytest.mark.parametrize("readers", [1, 2])
def test_loans_in_any_order_keep_their_values_and_give_their_blocks_back(readers):
    rng, loans, prepared_messages, received = random.Random(readers), [], [], []
    with Ring(readers=readers) as ring:
        ring.writer.takes_loans = True
        for number in range(600):
            pile, roll = rng.choice([loans, prepared_messages, received]), rng.random()
            if roll < 0.15:
                loans.append((number % 256, lend(ring, number % 256)))
            elif roll < 0.3 and loans:
                byte, loan = rng.choice(loans)
                prepared_messages.append(
                    (byte, ring.writer.stage([loan[: rng.choice([MB, BLOCK])]]))
                )
            elif roll < 0.4 and prepared_messages:
                byte, prepared = prepared_messages.pop()
                ring.writer.send(prepared)
                received += [(byte, reader.receive(0)[0]) for reader in ring.readers]
            elif roll < 0.45:
                ring.arenas[0].trim(0, 0)
            elif pile:
                del pile[rng.randrange(len(pile))]
            assert all(memoryview(frame)[-1] == byte for byte, frame in loans + received)
        loans = prepared_messages = received = pile = loan = prepared = None
        ring.arenas[0].trim(0, 0)
        assert ring.megabytes == 0


def test_a_loan_is_sent_as_itself_once_and_outlives_its_arena():
    with Ring() as ring:
        ring.writer.takes_loans = True
        loan = lend(ring, 1)
        first, second = map(memoryview, ring.pass_on([loan, loan]))
        for arena in ring.arenas:
            arena.leave()
        loan[0] = 2
        assert (first[0], second[0], ring.megabytes) == (2, 1, 2)
        del first, second
        assert (loan[-1], ring.megabytes) == (1, 1)
        with pytest.raises(_core.RingClosed):
            lend(ring, 1)
        del loan
        assert ring.megabytes == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_ends_a_loan_and_leaves_what_was_staged():
    with Ring() as ring:
        ring.writer.takes_loans = True
        staged, unsent = lend(ring, 1), lend(ring, 2)
        prepared = ring.writer.stage([staged])
        finish = in_a_child(lambda: (staged[0], unsent[0]) == (1, 2))
        staged[0] = unsent[0] = 3
        found = [bytes(ring.pass_on(message)[0])[0] for message in (prepared, [unsent])]
        assert finish() and found == [1, 3]
