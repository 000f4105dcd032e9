//! One test's surroundings, and the ways to run keyweir in them.

use std::{
    ffi::OsStr,
    fs,
    net::Ipv4Addr,
    os::unix::fs::{PermissionsExt, chown},
    path::PathBuf,
    process::Command,
    sync::Arc,
};

use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    Background, Done, Finish, Shell, binary, isolation::MAPPED_ROOT, origin::Origin, process::search_path,
    resolver::Resolver, until,
};

/// Where names resolve to. [`World::configure`] allows it.
pub const ORIGIN: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 10);
/// Where `private.test` resolves to. No configuration allows it.
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 66);
/// Made-up keys. keyweir finds them in `ANTHROPIC_API_KEY` and `OTHER_KEY`.
pub const ANTHROPIC_KEY: &str = "sk-ant-api03-madeUpForTests0123456789abcdefghij";
pub const OTHER_KEY: &str = "other-madeUp+key/0123456789=abcdef";
pub const ANTHROPIC: &str = "[providers.anthropic]\n";
pub const OPEN_SITE: &str = "[providers.site]\nhosts = ['site.test', '*.site.test']\nallow = ['* /**']\n";
/// A script that sends `$BODY`, or a short conversation, to Anthropic with the session's placeholder.
pub const MESSAGE: &str = r#"curl -sS https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
    -H 'content-type: application/json' --data-binary "${BODY:-"{\"model\":\"m\",\"messages\":[]}"}""#;
const NOBODY: u32 = 65534;

pub struct World {
    pub origin: Arc<Origin>,
    pub dns: Arc<Resolver>,
    pub runtime: Runtime,
    directory: TempDir,
}

impl World {
    /// Only for a process in namespaces of its own: see [`crate::isolated`].
    #[expect(clippy::new_without_default, reason = "it changes the namespace")]
    pub fn new() -> Self {
        assert!(crate::isolate().is_none(), "a world is made only in a namespace of its own");
        let directory = tempfile::Builder::new().prefix("world-").tempdir().unwrap();
        fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let script = r#"ip link set lo up
            mkdir home bin
            echo 'nameserver 127.0.0.1' >resolv.conf && mount --bind resolv.conf /etc/resolv.conf
            printf '127.0.0.1 localhost\n::1 localhost\n' >hosts && mount --bind hosts /etc/hosts
            echo 'hosts: files dns' >nsswitch.conf && mount --bind nsswitch.conf /etc/nsswitch.conf
            mount -t tmpfs none /run
            touch bin/keyweir && mount --bind "$1" bin/keyweir"#;
        let mut setup = Command::new("sh");
        setup
            .args(["-ec", script, "sh"])
            .arg(binary())
            .env("PATH", search_path())
            .current_dir(&directory)
            .finish()
            .ok();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let world =
            Self { origin: runtime.block_on(async { Origin::start() }), dns: Resolver::start(), runtime, directory };
        world.write("origin-ca.pem", world.origin.ca_pem());
        world
    }

    /// In the test's directory, which holds `keyweir.toml`, `state` and `home`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Writes `keyweir.toml`, with an `[upstream]` that trusts and allows the stand-in origin.
    pub fn configure(&self, text: &str) {
        let upstream = format!("[upstream]\nca_file = 'origin-ca.pem'\nallow_networks = ['{ORIGIN}']\n");
        let whole = if text.contains("[upstream]\n") {
            text.replace("[upstream]\n", &upstream)
        } else {
            format!("{text}\n{upstream}")
        };
        self.write("keyweir.toml", whole);
    }

    /// A program in `home`, with only `PATH` and `HOME` set. `keyweir` is on that path.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", format!("{}:{}", self.path("bin").display(), search_path()));
        command.env("HOME", self.path("home")).current_dir(self.path("home"));
        command
    }

    /// The same, with the state directory and the made-up keys.
    pub fn keyed_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        command.env("KEYWEIR_STATE_DIR", self.path("state")).env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("ANTHROPIC_API_KEY", ANTHROPIC_KEY).env("OTHER_KEY", OTHER_KEY);
        command
    }

    pub fn keyweir(&self, arguments: &[&str]) -> Command {
        let mut command = self.keyed_command(self.path("bin/keyweir"));
        command.args(arguments);
        command
    }

    /// Like [`Self::keyweir`], as a user with no capability. Use it before the state directory exists.
    pub fn keyweir_unprivileged(&self, arguments: &[&str]) -> Command {
        let mut command = self.keyed_command("setpriv");
        if std::env::var_os(MAPPED_ROOT).is_some() {
            command = self.keyed_command("unshare");
            command.args([format!("--map-user={NOBODY}"), format!("--map-group={NOBODY}")]);
        } else {
            fs::create_dir_all(self.path("state")).unwrap();
            ["state", "home"].iter().for_each(|name| chown(self.path(name), Some(NOBODY), Some(NOBODY)).unwrap());
            command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()]);
        }
        command.arg(self.path("bin/keyweir")).args(arguments);
        command
    }

    /// `keyweir run` under `keyweir.toml`; the caller adds the command.
    pub fn run(&self) -> Command {
        self.keyweir(&["run", "-c", "../keyweir.toml", "--"])
    }

    /// One script in one session.
    pub fn sh(&self, script: &str) -> Done {
        self.run().args(["sh", "-c", script]).finish()
    }

    /// One session for many scripts.
    pub fn workload(&self) -> Shell {
        self.run().arg("sh").shell()
    }

    /// Starts `keyweir serve` under `keyweir.toml`, and waits until it is ready.
    pub fn serve(&self) -> Background {
        let mut gateway = self.keyweir(&["serve", "-c", "../keyweir.toml"]).background();
        until("the gateway", || {
            assert!(gateway.child.try_wait().unwrap().is_none(), "the gateway ended");
            (self.keyweir(&["ready"]).finish().code == 0).then_some(())
        });
        // The log has a thread of its own. After this line, a test finds in it whatever the start had to say.
        until("the gateway's log", || gateway.log().contains("ready; sessions").then_some(()));
        gateway
    }

    /// The audit records that have all of these fields, as in `json!({ "event": "request" })`.
    pub fn audit(&self, fields: Value) -> Vec<Value> {
        let text = self.keyweir(&["audit", "--json"]).finish().ok();
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| fields.as_object().unwrap().iter().all(|(key, value)| record[key] == *value)).collect()
    }

    /// Waits for such a record, and returns the first.
    #[track_caller]
    pub fn record(&self, fields: Value) -> Value {
        until(&format!("a record with {fields}"), || self.audit(fields.clone()).into_iter().next())
    }
}

impl Drop for World {
    /// A mount point cannot be removed with its directory.
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.path("bin/keyweir"), nix::mount::MntFlags::MNT_DETACH);
    }
}
