"""The queue that the library's own threads wait on with a time-out."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorwire.channels.mailbox import Mailbox
from tests.support import scripts
from tests.support.values import LONG

ALMOST_DUE = """
    from tensorwire.channels.mailbox import Mailbox

    mailbox = Mailbox()
    for number in range(20_000):
        mailbox.put(number)
        assert mailbox.get(None) == number
        assert mailbox.get(number % 5 * 1e-6 + 1e-9) is None
"""


def test_a_time_out_that_passes_as_the_wait_begins_still_ends_it(tmp_path):
    scripts.run(scripts.write(tmp_path, ALMOST_DUE), timeout=LONG)


def test_every_item_of_several_writers_arrives_in_its_order():
    mailbox, start = Mailbox(), threading.Barrier(3)

    def write(writer):
        start.wait(LONG)
        for number in range(5000):
            mailbox.put((writer, number))

    with ThreadPoolExecutor(3) as pool:
        for writer in range(3):
            pool.submit(write, writer)
        items = [mailbox.get(LONG) for _ in range(15000)]
    for writer in range(3):
        assert [number for by, number in items if by == writer] == list(range(5000))
    assert mailbox.get(0) is None
