//! The mode "postgres" beside a direct connection, and beside the mode "tcp", which only copies bytes.

use keyweir_tests::{
    Finish, OTHER_KEY,
    postgres::{Postgres, program},
};

use crate::gauge::{Bench, median};

const RELAY: &str = "[providers.db]\nhosts = ['db.test:5432']\nmode = 'tcp'";
const LOGIN: &str = "[providers.db]\nhosts = ['db.test:5432']\nmode = 'postgres'\nuser = 'agent'\n\
                     secret = 'env:OTHER_KEY'\nenv = ['PGPASSWORD']\ndatabases = ['app']\nstatements = ['select']";
const WAYS: [(&str, Option<&str>); 3] = [("direct", None), ("mode tcp", Some(RELAY)), ("mode postgres", Some(LOGIN))];
const LOOKUP: &str = "\\set id random(1, 10000)\nselect name from items where id = :id;\n";
/// A title, a script for pgbench, and its protocol.
const LOADS: [(&str, &str, &str); 3] = [
    ("one row, simple", LOOKUP, "simple"),
    ("one row, prepared", LOOKUP, "prepared"),
    ("10,000 rows", "select * from items;\n", "simple"),
];

pub fn sql(bench: &Bench) {
    let world = &bench.world;
    let server = Postgres::start_for_agent(world, &[]);
    let items = "set role agent; create table items (id int primary key, name text); \
                 insert into items select n, repeat('x', 100) from generate_series(1, 10000) n";
    server.sql("app", items);

    println!(
        "\nSQL on one connection: µs for each statement\n  {:<18} {:>14} {:>14} {:>14}",
        "", WAYS[0].0, WAYS[1].0, WAYS[2].0
    );
    for (title, script, protocol) in LOADS {
        world.write("home/load.sql", script);
        let rounds: Vec<_> =
            (0..bench.rounds).map(|_| WAYS.map(|(_, rules)| latency(bench, rules, protocol))).collect();
        let [direct, relayed, judged] = [0, 1, 2].map(|way| median(rounds.iter().map(|round| round[way])));
        println!("  {title:<18} {direct:>14.0} {relayed:>14.0} {judged:>14.0}");
    }
}

/// The mean time of a statement in one run of pgbench, in microseconds.
fn latency(bench: &Bench, rules: Option<&str>, protocol: &str) -> f64 {
    let mut command = bench.on_both_cores(&[]);
    if let Some(rules) = rules {
        bench.world.configure(rules);
        command.args(["keyweir", "run", "-c", "../keyweir.toml", "--"]);
    }
    if rules != Some(LOGIN) {
        command.args(["env", &format!("PGPASSWORD={OTHER_KEY}")]);
    }
    command.arg(program("pgbench")).args(["--no-vacuum", "--file", "load.sql", "--protocol", protocol]);
    command.args(["--time", &bench.seconds.ceil().to_string(), "--host", "db.test", "--username", "agent", "app"]);
    let report = command.finish().ok();
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse::<f64>().ok());
    1e6 / rate.expect("pgbench reports its rate")
}
