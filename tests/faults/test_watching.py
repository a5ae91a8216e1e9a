import html.parser

import dask.array as da
import h5py
import numpy as np

import dask_h5dist as h5d
from dask_h5dist._api import health
from tests.faults.steps import before_steps

X = np.arange(12).reshape(6, 2)


def test_watcher_sees_whole_partitions_and_true_counts(tmp_path):
    lazy = h5d.store(da.from_array(X, chunks=2), tmp_path / "s", compute=False)
    s, counts = h5d.Store(tmp_path / "s"), set()

    def watch(*_):
        status = s.status()
        assert not status.damaged
        assert {p.path for p in status.done} == set(s.path.glob("s_0*.h5"))
        assert status.flags.get("OK", 0) == 2 * len(status.done) == 6 - 2 * len(status.pending)
        counts.add(len(status.done))

    with h5py.File(s.master), before_steps(watch):
        lazy.compute()
    assert counts == {0, 1, 2, 3}


def test_files_moving_under_a_watcher_are_not_damage(tmp_path, monkeypatch):
    s, examine = h5d.store(X, tmp_path / "s", partition_size=2), health.examine

    def overtaken(*args, **options):
        monkeypatch.setattr(health, "examine", examine)
        h5d.store(X[:4], s.path, mode="w").vacuum()
        return examine(*args, **options)

    monkeypatch.setattr(health, "examine", overtaken)
    status = s.status()
    assert (len(status.done), status.damaged, status.flags) == (1, (), {"OK": 4})


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_notebook_view_maps_partitions_and_escapes_text(tmp_path):
    path, name, dim, flag, key, value = texts = [f"\"'><i id={n}>&amp;" for n in range(6)]
    s = h5d.create(tmp_path / path, {name: (6,)}, "i2", partition_size=2, dim=dim, attrs={key: value})
    s.write(0, [1, 2], flags=flag)
    s.partitions[2].path.unlink()
    page = Page(s._repr_html_())
    assert page.tags <= {"div", "b", "code", "table", "tr", "td", "span"}
    assert {name for name, _ in page.attributes} == {"style", "title"}
    assert all(text in page.text for text in texts)
    titles = [text for name, text in page.attributes if name == "title" and text]
    assert [title.split(": ")[-1] for title in titles] == [
        *("rows 0:2, done", "rows 2:4, pending", "rows 4:6, damaged")
    ]
