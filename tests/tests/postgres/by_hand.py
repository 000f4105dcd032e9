"""Messages that no driver sends. `statements` lists select, and a delete waits for a person who never answers."""

import struct

from wire import SYNC, Client, message, parse, query, run


def expect(found, expected):
    assert found == expected, f"{found} is not {expected}"


# TLS from the first byte, and a later version of the protocol, as newer clients have them.
db = Client(tls=True).log_in(minor=2, more=b"_pq_.extension\0on\0")
assert db.greeting.startswith("v R R S"), db.greeting

# Each refusal keeps its place among answers that are still on their way.
expect(db.ask(query(b"select 1") + query(b"drop table t") + query(b""), 3), "T D C Z 42501 Z I Z")
select, drop = parse(b"", b"select 1") + run(b""), parse(b"", b"drop table t") + run(b"")
expect(db.ask(select + drop + select + SYNC + select + SYNC, 2), "1 2 D C 42501 Z 1 2 D C Z")
expect(db.ask(parse(b"", b"select 1/0") + run(b"") + drop + SYNC), "1 22012 Z")

# A name stands for what the server has under it, whatever else was tried.
name = b"n" * 63
expect(db.ask(parse(name + b"a", b"delete from t") + SYNC), "1 Z")
expect(db.ask(parse(name + b"b", b"select 1") + SYNC), "42P05 Z")
expect(db.ask(run(name + b"b") + SYNC), "42501 Z")
expect(db.ask(query(b"execute " + name)), "42501 Z")
expect(db.ask(parse(b"s", b"select 1") + SYNC), "1 Z")
expect(db.ask(query(b"deallocate s") + parse(b"s", b"delete from t") + SYNC + run(b"s") + SYNC, 3), "C Z 1 Z 42501 Z")
expect(db.ask(run(b"unknown") + SYNC), "26000 Z")

# A text that other settings would split differently cannot follow a function that may have changed them.
change = parse(b"", b"select configure('standard_conforming_strings', 'off')") + run(b"")
expect(db.ask(change + parse(b"", rb"select '\', '; --'") + SYNC), "1 2 D C 42501 Z")
# JDBC sends a BEGIN ahead of a transaction's first query, and that runs no function.
begin, like = parse(b"", b"begin") + run(b""), parse(b"", rb"select 'a' like 'a' escape '\'") + run(b"")
expect(db.ask(begin + like + SYNC + query(b"rollback"), 2), "1 2 C 1 2 D C Z C Z")
# `set_config` cannot be called by its number.
expect(db.ask(message(b"F", struct.pack("!IHHH", 2078, 0, 0, 0))), "42501 Z")
expect(db.ask(message(b"d", b"stray rows") + query(b"select 1")), "T D C Z")

for malformed in (
    b"Q\0\0\0\3",
    b"Q\xff\xff\xff\xff",
    message(b"Q", b"select 1"),
    query(b"select 1\0; x"),
    message(b"?", b""),
):
    expect(Client().log_in().ask(malformed), "08P01")
expect(Client().log_in().ask(b"Q\x10\0\0\0"), "54000")
expect(Client().ask(b"GET / HTTP/1.1\r\n\r\n"), "08P01")
expect(Client().ask(message(b"", struct.pack("!HH", 2, 0))), "08P01")
print("done")
