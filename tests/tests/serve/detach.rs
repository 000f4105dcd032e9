//! `serve --detach`.

use std::fs;

use keyweir_tests::*;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

#[test]
fn it_returns_once_the_gateway_is_ready_and_names_its_process() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        // The gateway keeps the command's output open, so that goes to a file.
        let start = "keyweir serve -c ../keyweir.toml --detach >said 2>&1";
        world.keyed_command("sh").args(["-c", start]).finish().ok();
        let is_serving = || world.keyweir(&["session", "list"]).finish().code == 0;
        assert!(is_serving());

        let said = fs::read_to_string(world.path("home/said")).unwrap();
        let id = said.lines().find_map(|line| line.strip_prefix("keyweir: the gateway runs as process "));
        kill(Pid::from_raw(id.expect(&said).parse().unwrap()), Signal::SIGTERM).unwrap();
        until("the gateway to stop", || (!is_serving()).then_some(()));
    });
}
