use std::thread;

use keyweir_config::schema::Limits;

use super::*;
use crate::memory::MemoryAccount;

fn read_now(text: impl AsRef<[u8]>) -> Result<Vec<Statement>, Rejected> {
    let memory = Arc::<MemoryAccount>::default().for_buffers(&Limits::default());
    let text = text.as_ref().to_vec();
    thread::Builder::new().stack_size(STACK_SIZE).spawn(move || read(&text, memory)).unwrap().join().unwrap()
}

#[track_caller]
fn summary_of(text: &str) -> Summary {
    let mut summary = Summary::default();
    let statements = read_now(text).unwrap_or_else(|rejected| panic!("{text}: {rejected:?}"));
    statements.iter().for_each(|statement| summary.add(&statement.summary));
    summary
}

/// Each line is a text, `=>`, and what `describe` must say of it.
#[track_caller]
fn assert_cases(cases: &str, describe: impl Fn(&str) -> String) {
    let cases = cases.lines().filter_map(|line| line.trim().rsplit_once(" =>"));
    let outcomes = cases.map(|(text, expected)| (text, expected.trim(), describe(text)));
    let wrong: Vec<_> = outcomes.filter(|(_, expected, found)| expected != found).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_write_is_found_wherever_it_stands() {
    let cases = "
        select 1; values (2); table t => select
        /* nothing */ =>
        do '' => do
        insert into t values (1) => insert
        insert into t select * from u on conflict (a) do update set a = 1 => insert update
        with gone as (delete from t returning *) select * from gone => select delete
        select (with x as (update t set a = 1 returning a) select a from x) => select update
        (with x as (insert into t default values returning a) select 1) union select 2 => select insert
        explain analyze delete from t => explain delete
        explain (analyze) create table u as select 1 => explain create
        select 1 into u => select create
        select 1; /* ; */ delete from t -- ; drop table t => select delete
        select ';delete from t', $a$;delete from t$a$ => select
        merge into t using u on true when matched then delete when not matched then insert values (1) => merge insert delete
        copy t to stdout => copy select
        copy t from stdin => copy insert
        copy (delete from t returning *) to stdout => copy delete
        copy (select 1) to program 'true' => copy select admin
        copy t to '/tmp/t' => copy select admin
        prepare p as delete from t => prepare delete
        declare c cursor for select 1; fetch c; close c => close declare fetch select
        lock t in access share mode => select
        lock t => lock
        select setval('s', 1) => select update
        select lo_unlink(1), (1).lo_creat, pg_notify('a', 'b') => select insert delete notify
        select 1 order by (select pg_catalog.pg_terminate_backend(1)) => select admin
        create index on t (a); comment on table t is ''; drop view v; truncate t => truncate create alter drop
        grant select on t to u; vacuum; call p() => grant call maintain
        begin; savepoint a; rollback; set a.b = 1; show all; commit => begin commit rollback savepoint set show
        prepare transaction 'a' => admin
        do $$ begin delete from t; end $$ => delete do
        do $$ declare n int := 1; r t%rowtype; begin select a, b into strict n, r.a from t; n := n + 1; end $$ => select do
        do $$ begin if not exists (select 1) then create type e as enum (); else truncate t; end if; end $$ => truncate create do
        do $$ <<a>> begin for i in reverse 3..1 by 1 loop insert into t values (i); exit a when i > 1; end loop; end a $$ => insert do
        do $$ declare r record; begin for r in delete from t returning * loop raise notice '%', r; end loop; end $$ => delete do
        do $$ begin null; exception when others then update t set a = 1; raise exception using hint = 'a'; end $$ => update do
        do $$ begin case 1 when 1 then drop table t; else perform lo_unlink(1); end case; end $$ => select delete drop do
        do $$ begin while lo_unlink(1) > 0 loop end loop; end $$ => delete do
        do $$ begin raise 'a' using column = 'b', table = lo_unlink(1); end $$ => delete do
        do $$ declare c cursor (a int) for delete from t; begin open c(1); fetch c into a; close c; end $$ => close fetch delete do
        do $$ #variable_conflict error declare a alias for $1; begin for r in c loop end loop; open c for table t; end $$ => select do
        create function f() returns void language sql as 'delete from t' => delete create
        create function f() returns void begin atomic delete from t; end => delete create
        create function f() returns setof t language plpgsql as $$ begin return next r; return query table t; end $$ => select create
        create function f() returns trigger language plpgsql as $$ begin new.at = now(); return new; end $$ => create
        create cast (text as int) with function lo_unlink(oid) => delete create
        select l.dblink_url from links l => select";
    assert_cases(cases, |text| {
        let summary = summary_of(text);
        summary.unreadable_code.clone().unwrap_or_else(|| summary.words().join(" "))
    });
}

#[test]
fn tables_are_named_and_with_queries_are_not() {
    let cases = r#"
        select * from a, s.b join "C" on exists (select from d) => C a d s.b
        with x as (select * from a) select * from x => a
        with t as (select * from t) select * from t => t
        with recursive x as (select * from x) select * from x =>
        with t as (select 1) delete from t => t
        select (with t as (select 1) select 1), (select 1 from t) => t
        select * from t o for update of o => t
        drop table a, s.b => a s.b
        do $$ begin insert into a select * from b; end $$ => a b"#;
    assert_cases(cases, |text| Vec::from_iter(summary_of(text).tables).join(" "));
}

#[test]
fn some_statements_are_refused_under_any_rules_and_no_refusal_quotes_them() {
    let cases = r#"
        set role canary => user
        set local "ROLE" = 'canary' => user
        set role none => user
        set session authorization canary => user
        alter user current_user password 'canary' => user
        create role canary => user
        alter role a rename to canary => user
        grant canary to a => user
        alter database d set role = canary => user
        select pg_catalog.set_config('Role', 'canary', false) => user
        select set_config(U&'r\006fle', 'canary', false) => user
        update pg_settings set setting = 'canary' => user
        do $$ begin if true then alter role a password 'canary'; end if; end $$ => user
        do $$ declare a text := set_config('role', 'canary', false); begin end $$ => user
        create function f() returns void language sql as $$ alter role a password 'canary' $$ => user
        set standard_conforming_strings = off => settings
        set names 'SJIS' => settings
        set client_encoding = 'win932' => settings
        select set_config('client_encoding', $1, false) => settings
        select set_config('ro' || 'le', 'canary', false) => parser
        select query_to_xml('canary', true, true, '') => parser
        select ('canary'::text).ts_stat => parser
        create aggregate a(text, bool) (sfunc = pg_catalog.set_config, stype = text, initcond = 'canary') => parser
        create operator === (rightarg = text, function = 'ts_stat') => parser
        select $é$canary$é$ => parser
        select 'canary => parser
        selec 'canary' => parser
        select 1 'canary' => parser
        reset role; set session authorization default; set names 'utf-8'; set standard_conforming_strings to on =>
        select set_config('search_path', $1, false) =>"#;
    assert_cases(cases, |text| {
        let Err(rejected) = read_now(text) else { return String::new() };
        assert!(!rejected.refusal.message.contains("canary"), "{rejected:?}");
        rejected.refusal.rule.unwrap_or_default()
    });
}

#[test]
fn code_that_cannot_be_read_is_marked() {
    for text in [
        "do $$ begin execute 'canary'; end $$",
        "do $$ begin for r in execute canary loop end loop; end $$",
        "do $$ begin open c for execute canary; end $$",
        "do $$ begin deallocate canary; end $$",
        "do $$ begin selec 'canary'; end $$",
        "do language plperl 'canary'",
        "create function f() returns void language plpgsql as $$ begin return query execute 'canary'; end $$",
        "create function f(text) returns text language sql as $$ select set_config($1, 'canary', false) $$",
    ] {
        assert!(summary_of(text).unreadable_code.is_some_and(|why| !why.contains("canary")), "{text}");
    }
}

#[test]
fn each_way_out_of_a_read_only_transaction_is_seen() {
    let cases = "
        begin read write => true
        start transaction isolation level serializable, read write => true
        set transaction read write => true
        set session characteristics as transaction read write => true
        set default_transaction_read_only = 0 => true
        set transaction_read_only to default => true
        reset transaction_read_only => true
        select set_config('transaction_read_only', null, true) => true
        select set_config('default_transaction_read_only', 'of', false) => true
        begin isolation level repeatable read, read only => false
        set transaction snapshot '1' => false
        set default_transaction_read_only = true; reset all; discard all => false";
    assert_cases(cases, |text| summary_of(text).lifts_read_only.to_string());
}

#[test]
fn deep_and_long_texts_are_read_or_refused() {
    let chain = |terms| format!("select lo_unlink(1){}", " + 1".repeat(terms));
    assert_eq!(summary_of(&chain(500)).words(), ["select", "delete"]);
    assert_eq!(summary_of(&format!("select 1{}", " union all select 1".repeat(500))).words(), ["select"]);
    for text in [chain(100_000), format!("select {}1{}", "(".repeat(50_000), ")".repeat(50_000))] {
        assert_eq!(read_now(text).unwrap_err().refusal.rule.unwrap(), UNREADABLE_RULE);
    }
    for text in [format!("select 1{}", ",1".repeat(MAX_TOKENS)), " ".repeat(MAX_TEXT_BYTES + 1)] {
        assert_eq!(read_now(text).unwrap_err().refusal.reason, Reason::TooLarge);
    }
}

#[test]
fn a_row_of_operators_that_would_hold_up_the_lexer_is_refused() {
    let rows =
        ["+".repeat(1 << 20), "/*".repeat(4_000) + &"*/".repeat(4_000), format!("{} 1 ", "+-".repeat(500)).repeat(50)];
    for row in rows {
        assert_eq!(read_now(format!("select 1 {row} + 1")).unwrap_err().refusal.reason, Reason::TooLarge);
    }
    let in_code = format!("do E'begin perform 1 {} 1; end'", "\\053".repeat(5_000));
    assert_eq!(read_now(in_code).unwrap_err().refusal.reason, Reason::TooLarge);

    let with_banners = format!("{}\nselect '{}';\n", "-".repeat(120), "=".repeat(100)).repeat(1_000);
    assert_eq!(summary_of(&with_banners).words(), ["select"]);
}

#[test]
fn text_in_a_legacy_encoding_is_read() {
    assert_eq!(read_now(b"select '\xe9'; delete from t").unwrap().len(), 2);
    assert!(depends_on_settings(br"select '\''") && depends_on_settings(b"select E'\x95\\ '"));
    assert!(!depends_on_settings(br"select '\d+'"));
}
