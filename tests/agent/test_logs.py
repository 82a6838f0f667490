import os

from llmgw.agent import logs


def writer(path, *secrets):
    reader, into = os.pipe()
    return logs.LogWriter(reader, path, logs.Redactor(secrets)), into


def test_a_secret_is_redacted_even_if_it_arrives_in_pieces(tmp_path):
    log, pipe = writer(tmp_path / "log", "hunter22")
    for piece in b"key: hun", b"ter22\nlast":
        os.write(pipe, piece)
        log._take()
    log.flush()
    assert logs.tail(tmp_path / "log", 5) == ["key: [secret]", "last"]


def test_a_log_is_rotated_and_read_across_the_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 100)
    log, pipe = writer(tmp_path / "log")
    (tmp_path / "log").touch()
    following = logs.follow(tmp_path / "log", 5)
    followed = next(following)
    for number in range(30):
        os.write(pipe, b"line %03d\n" % number)
        log.flush()
        followed += next(following) if number % 5 == 0 else []
    while len(followed) < 30:
        followed += next(following)
    assert followed == [f"line {number:03}" for number in range(30)]
    assert logs.tail(tmp_path / "log", 12) == followed[-12:]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 220
