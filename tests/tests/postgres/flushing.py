"""A select is answered at its Flush, though the delete behind it waits for a person."""

from wire import FLUSH, Client, parse, run

select, delete = parse(b"", b"select 1") + run(b""), parse(b"", b"delete from t") + run(b"")
answer = Client().log_in().ask(select + FLUSH + delete, end="C")
assert answer == "1 2 D C", answer
print("done")
