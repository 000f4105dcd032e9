//! The mode "postgres": real clients, through `keyweir run`, to a real server.

mod clients;
mod logins;
mod operating;
mod statements;

use keyweir_tests::{
    Done, World,
    postgres::{DB, Postgres},
};
use serde_json::{Value, json};

const SELECT_ONLY: &str = "statements = ['select']\n";
const PSQL: &str = "psql -XAtq -v VERBOSITY=verbose";

/// A server that takes only TLS. The user `agent` owns the database `app`, with a table `t` of three rows.
fn start(world: &World) -> Postgres<'_> {
    let server = Postgres::start_for_agent(world, &[("log_statement", "all")]);
    server.sql(
        "app",
        "set role agent;
         create table t as select generate_series(1, 3) as n;
         create function wipe() returns void language sql as 'delete from t';
         create function configure(text, text) returns text language sql as 'select set_config($1, $2, false)'",
    );
    server
}

/// Runs a script of psql's, which goes on after an error.
fn psql(world: &World, script: &str) -> Done {
    world.write("home/script.sql", script);
    world.sh(&format!("{PSQL} -f script.sql"))
}

fn rows(server: &Postgres<'_>) -> String {
    server.sql("app", "select string_agg(n::text, ' ' order by n) from t")
}

fn refusals(world: &World) -> Vec<Value> {
    world.audit(json!({ "event": "request", "decision": "deny" }))
}

/// The `rule` of each refusal, in order.
fn refusing_rules(world: &World) -> Vec<String> {
    refusals(world).iter().map(|record| record["rule"].as_str().unwrap_or_default().into()).collect()
}
