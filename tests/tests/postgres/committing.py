"""The second insert breaks a deferred constraint, which the server finds only at the Sync."""

from wire import SYNC, Client, parse, run

db = Client().log_in()
answers = [db.ask(parse(b"", b"insert into t values (4)") + run(b"") + SYNC) for _ in range(2)]
assert answers == ["1 2 C Z", "1 2 C 23505 Z"], answers
print("done")
