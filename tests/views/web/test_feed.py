import json
import random

from tuner.views.web.feed import Feed, LazyPart


def test_a_reader_gets_only_what_changed_and_ends_up_with_everything():
    rng = random.Random(0)
    feed, readers = Feed(), [{"cursor": "", "parts": {}} for _ in range(3)]
    for _ in range(200):
        parts = {name: rng.randrange(2) for name in rng.sample("abcdef", 5)}
        feed.update(parts)
        for reader in [readers[0], *(other for other in readers[1:] if rng.random() < 0.3)]:
            news = json.loads(feed.since(reader["cursor"]))
            if reader is readers[0]:  # it has seen the version before
                assert all(reader["parts"].get(name, "new") != part for name, part in news["parts"].items())
            reader.update(cursor=news["cursor"], parts=reader["parts"] | news["parts"])
            assert {name: part for name, part in reader["parts"].items() if part is not None} == parts


def test_a_lazy_part_is_built_only_when_its_stamp_changes():
    feed, builds = Feed(), iter(range(9))
    held = []
    for stamp in (1, 1, 2, None, 2):
        feed.update({"a": LazyPart(stamp, lambda: next(builds))} if stamp else {})
        held.append(json.loads(feed.since(""))["parts"]["a"])
    assert held == [0, 0, 1, None, 2]


def test_a_cursor_of_another_server_gets_the_whole_feed():
    feeds = [Feed(), Feed()]
    for feed in feeds:
        feed.update({"a": 1})
    for cursor in (json.loads(feeds[0].since(""))["cursor"], "nonsense", "-"):
        news = json.loads(feeds[1].since(cursor))
        assert news["is_whole"] and news["parts"] == {"a": 1}
