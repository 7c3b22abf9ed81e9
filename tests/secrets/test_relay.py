"""The relay gives each attempt's log all of its output, though an attempt begins without waiting for it."""

import os
import random
from contextlib import closing

from tuner.secrets.relay import Relay


def test_each_log_has_exactly_what_its_attempt_wrote(tmp_path):
    draw = random.Random(0)
    with closing(Relay()) as relay:
        for attempt in range(300):
            log = tmp_path / f"{attempt}.log"
            pieces = [b"%d %s" % (attempt, draw.choice([b"", b"\n", b"line\n" * 2000])) for _ in range(attempt % 4)]
            relay.begin(log)
            for piece in pieces:
                os.write(relay.descriptor, piece)
            relay.end()
            assert log.read_bytes() == b"".join(pieces)


def test_the_last_words_of_a_worker_that_dies_reach_its_log(tmp_path):
    with closing(Relay()) as relay:
        relay.begin(tmp_path / "output.log")
        os.write(relay.descriptor, b"Segmentation fault")
    assert (tmp_path / "output.log").read_bytes() == b"Segmentation fault"
