from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.store.verification_records import FILE_NAME, KEY_SIZE, add_flags, read_flags


def make_key(number):
    """Return a key in the first bucket."""
    return (number << 16).to_bytes(KEY_SIZE)


def test_flags_accumulate_and_file_layout_is_stable(home):
    for flags in (0b01, 0b10, 0):
        add_flags(load_settings(), make_key(1), flags)
    assert (read_flags(home, make_key(1)), read_flags(home, make_key(2))) == (0b11, None)
    assert (home / FILE_NAME).read_bytes()[:12] == make_key(1) + b"\x03"


def test_full_bucket_replaces_oldest_record(home, monkeypatch):
    for number in range(1, 19):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda number=number: number)
            add_flags(load_settings(), make_key(number), 1)
    assert [number for number in range(1, 19) if read_flags(home, make_key(number)) is None] == [1, 2]
    assert (home / FILE_NAME).stat().st_size == 256


def test_unusable_file_means_no_record(home):
    (home / FILE_NAME).mkdir(parents=True)
    add_flags(load_settings(), make_key(1), 1)
    assert read_flags(home, make_key(1)) is None


def test_sync_replicates_records_between_hosts(postgres_url, tmp_path):
    engines = [Filter(settings=load_settings(tmp_path / name, {"dns_resolver": "127.0.0.1:1"})) for name in "ab"]
    for number in (1, 2):
        for flags, engine in enumerate(engines, 1):
            add_flags(engine.settings, make_key(number), flags)
        for engine in (*engines, engines[0]):
            engine.sync()
        assert [read_flags(engine.settings.home, make_key(number)) for engine in engines] == [0b11, 0b11]
