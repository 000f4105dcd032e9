//! People's logins. A real provider shows that they work, and a stand-in signs what no real one would.

use std::{
    future::ready,
    time::{SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::{
    digest::{SHA256, digest},
    hmac,
    signature::{Ed25519KeyPair, KeyPair},
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keyweir_tests::identity_provider::{self as provider, ISSUER, query_of};

use super::*;

const PROFILES: &str = "[providers.site]\nhosts = ['site.test']\nallow = ['GET /**']\nask = ['DELETE /**']\n\
    [profiles.a]\nproviders = ['site']\n[profiles.b]\nproviders = ['site']\n";
const ROLES: &str = "roles = { viewer = ['staff'], approver = ['oncall'], orchestrator = ['team-a'], admin = ['platform'] }\n\
    profiles = { team-a = ['a'], oncall = ['b'] }\n";
const STAND_IN: &str = "https://login.test";
const USERS: &[(&str, &[&str])] =
    &[("root", &["platform"]), ("mixed", &["staff", "oncall", "team-a"]), ("dev", &["team-a"]), ("guest", &["sales"])];

fn settings(issuer: &str, rest: &str) -> String {
    format!("{PROFILES}[admin.oidc]\nissuer = '{issuer}'\nclient_id = 'keyweir'\n{rest}\n")
}

fn reload(world: &World, configuration: &str) {
    configure(world, configuration);
    world.keyweir(&["reload"]).finish().ok();
}

fn status_with(world: &World, token: &str) -> u16 {
    Api::with_bearer(world, token).status("GET /v1/sessions")
}

/// What the console's page does. `at_issuer` goes to the URL, and returns the parameters that come back.
fn log_in(world: &World, at_issuer: impl FnOnce(&str) -> Value) -> (u16, Value) {
    let page = Api::with_bearer(world, "none");
    let (status, begun) = page.call("POST /v1/login/begin", Value::Null);
    assert_eq!(status, 200, "{begun}");
    let mut answer = json!({ "ticket": begun["ticket"] });
    answer.as_object_mut().unwrap().append(at_issuer(begun["url"].as_str().unwrap()).as_object_mut().unwrap());
    page.call("POST /v1/login/finish", answer)
}

#[track_caller]
fn token_of(login: (u16, Value)) -> String {
    login.1["token"].as_str().unwrap_or_else(|| panic!("{login:?}")).into()
}

#[test]
fn a_person_has_the_rights_of_each_of_their_groups_and_no_more() {
    isolated(|world| {
        let Some(_provider) = provider::start(world, USERS) else { return };
        let _gateway = serve(world, &settings(ISSUER, ROLES));
        let person = |name| Api::with_bearer(world, &provider::id_token(world, "keyweir", name));
        let [root, mixed, dev, guest] = ["root", "mixed", "dev", "guest"].map(person);
        let tasks = ["a", "b"].map(|name| root.create(json!({ "name": name, "profile": name })));
        let _waiting = tasks.each_ref().map(|task| task.command("curl -s -XDELETE https://site.test/").background());
        let waiting =
            until("both to wait", || mixed.get("/v1/approvals").as_array().cloned().filter(|all| all.len() == 2));

        assert_eq!((mixed.names("/v1/sessions").len(), dev.names("/v1/sessions")), (2, vec!["a".to_owned()]));
        // They read everywhere, approve in `b` and manage `a`. No role lends its profiles to another.
        let has_login = |name| mixed.get(&format!("/v1/sessions/{name}")).get("proxy_url").is_some();
        assert_eq!(["a", "b"].map(has_login), [true, false]);
        for entry in waiting {
            let line = format!("POST /v1/approvals/{}", entry["id"].as_str().unwrap());
            assert_eq!(entry.get("body").is_some(), entry["profile"] == "b");
            let expected = if entry["profile"] == "b" { 204 } else { 403 };
            assert_eq!(mixed.call(&line, json!({ "answer": "once" })).0, expected);
        }
        let may = json!({ "approve": ["b"], "revoke": ["a"], "read_captures": [] });
        assert_eq!(mixed.get("/v1/activity")["may"], may);
        assert_eq!(mixed.call("POST /v1/sessions", json!({ "name": "c", "profile": "b" })).0, 403);
        let lines = ["DELETE /v1/sessions/b", "DELETE /v1/sessions/a", "GET /metrics", "POST /v1/reload"];
        assert_eq!(lines.map(|line| mixed.status(line)), [403, 204, 200, 403]);
        assert_eq!((dev.status("DELETE /v1/sessions/b"), guest.status("GET /openapi.json")), (404, 403));
        assert_eq!(status_with(world, &provider::id_token(world, "another-client", "root")), 401);

        reload(world, &settings(ISSUER, "roles = { viewer = ['platform'] }"));
        assert_eq!([root.status("POST /v1/reload"), mixed.status("GET /v1/sessions")], [403, 403]);
        world.record(json!({ "event": "approval", "outcome": "once", "actor": "mixed@corp.test" }));
        world.record(json!({ "event": "session", "outcome": "started", "actor": "root@corp.test" }));
        world.record(json!({ "event": "access", "outcome": "login_failed", "actor": "guest@corp.test" }));
    });
}

#[test]
fn an_issuer_that_is_down_stops_nothing_else_and_its_new_key_is_followed() {
    isolated(|world| {
        let _gateway = serve(world, &settings(ISSUER, ROLES));
        let by_token = Api::with_token(world, "root");
        assert_eq!([by_token.status("POST /v1/login/begin"), by_token.status("GET /v1/sessions")], [503, 200]);

        let Some(first) = provider::start(world, USERS) else { return };
        let old = provider::id_token(world, "keyweir", "root");
        assert_eq!(status_with(world, &old), 200);
        drop(first);
        assert_eq!(status_with(world, &old), 200);
        let _second = provider::start(world, USERS);
        assert_eq!(status_with(world, &provider::id_token(world, "keyweir", "root")), 200);
        assert_eq!(status_with(world, &old), 401);
    });
}

#[test]
fn a_login_to_the_console_lasts_through_a_restart_until_it_is_ended() {
    isolated(|world| {
        let Some(_provider) = provider::start(world, USERS) else { return };
        let gateway = serve(world, &settings(ISSUER, ROLES));
        let log_in_as = |user| log_in(world, |url| provider::authorize(world, url, user));
        // This provider takes no client without a secret.
        assert_has(&log_in_as("root").1.to_string(), "client_secret");
        let with_secret = |rest: &str| settings(ISSUER, &format!("client_secret = 'env:OTHER_KEY'\n{rest}"));
        reload(world, &with_secret(ROLES));
        assert_eq!(log_in_as("guest").0, 403);
        let [leaving, staying, demoted] = ["root", "root", "dev"].map(|user| token_of(log_in_as(user)));
        assert_eq!(Api::with_bearer(world, &leaving).status("DELETE /v1/login"), 204);

        drop(gateway);
        let _gateway = world.serve();
        let statuses = || [&leaving, &staying, &demoted].map(|token| status_with(world, token));
        assert_eq!(statuses(), [401, 200, 200]);
        reload(world, &with_secret("roles = { admin = ['platform'] }"));
        assert_eq!(statuses(), [401, 200, 403]);
        reload(world, &with_secret(&format!("{ROLES}login_ttl = '1s'")));
        until("the logins to expire", || (statuses() == [401; 3]).then_some(()));

        world.record(json!({ "outcome": "logged_in", "actor": "dev@corp.test", "source": "127.0.0.1" }));
        world.record(json!({ "outcome": "logged_out", "actor": "root@corp.test" }));
        assert_eq!(world.command("grep").args(["-rlF", "-e", &staying, "-e", OTHER_KEY, "../state"]).finish().out, "");
    });
}

/// An issuer on the stand-in origin, which signs whatever it is given.
struct StandIn(Ed25519KeyPair);

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// The header and the claims of a good token, with changes to each. A claim that is set to null is left out.
fn message(header: Value, claims: Value) -> String {
    let changed = |mut base: Value, changes: Value| {
        let members = base.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        encode(base.to_string())
    };
    let good = json!({ "iss": STAND_IN, "aud": "keyweir", "sub": "u1", "exp": now() + 600, "groups": ["platform"] });
    format!("{}.{}", changed(json!({ "alg": "EdDSA", "kid": "k" }), header), changed(good, claims))
}

impl StandIn {
    fn with_new_key() -> Self {
        Self(Ed25519KeyPair::generate().unwrap())
    }

    fn start(world: &World) -> Self {
        let issuer = Self::with_new_key();
        let keys = json!({ "keys": [{ "kty": 7 }, issuer.jwk()] });
        world.origin.route("/keys", move |_| ready(json_reply(200, &keys)));
        let url = |path| format!("{STAND_IN}/{path}");
        let document = json!({
            "issuer": STAND_IN, "jwks_uri": url("keys"), "token_endpoint": url("token"),
            "authorization_endpoint": url("authorize?tenant=1"), "scopes_supported": ["openid", "groups"],
        });
        world.origin.route("/.well-known/openid-configuration", move |_| ready(json_reply(200, &document)));
        issuer
    }

    fn jwk(&self) -> Value {
        json!({ "kty": "OKP", "crv": "Ed25519", "kid": "k", "x": encode(self.0.public_key()) })
    }

    fn sign(&self, header: Value, claims: Value) -> String {
        let message = message(header, claims);
        format!("{message}.{}", encode(self.0.sign(message.as_bytes())))
    }

    fn token(&self, claims: Value) -> String {
        self.sign(json!({}), claims)
    }

    /// Has the token endpoint answer with a token for this authorization URL, and returns the browser's parameters.
    fn authorize(&self, world: &World, url: &str, nonce: Option<&str>) -> Value {
        let asked = query_of(url);
        let answer = json!({ "id_token": self.token(json!({ "nonce": nonce.or(asked["nonce"].as_str()) })) });
        world.origin.route("/token", move |_| ready(json_reply(200, &answer)));
        json!({ "code": "c", "state": asked["state"] })
    }
}

#[test]
fn an_id_token_needs_the_issuers_signature_this_audience_and_time_to_live() {
    isolated(|world| {
        let issuer = StandIn::start(world);
        let _gateway = serve(world, &settings(STAND_IN, ROLES));
        let good = [json!({}), json!({ "aud": ["x", "keyweir"], "azp": "keyweir" }), json!({ "groups": "platform" })];
        assert_eq!(good.map(|claims| status_with(world, &issuer.token(claims))), [200; 3]);

        let mut bad = Vec::from(
            [
                json!({ "iss": "https://login.test/other" }),
                json!({ "iss": null }),
                json!({ "aud": "keyweir2" }),
                json!({ "aud": null }),
                json!({ "aud": ["x", "keyweir"], "azp": "x" }),
                json!({ "exp": now() - 1 }),
                json!({ "exp": null }),
                json!({ "nbf": now() + 300 }),
                json!({ "sub": null }),
                json!({ "sub": "one\ntwo" }),
            ]
            .map(|claims| issuer.token(claims)),
        );
        let headers = [json!({ "typ": "at+jwt" }), json!({ "crit": ["x"] }), json!({ "alg": "ES256" })];
        bad.extend(headers.map(|header| issuer.sign(header, json!({}))));
        let (stranger, by_hmac) = (StandIn::with_new_key(), message(json!({ "alg": "HS256" }), json!({})));
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, issuer.0.public_key().as_ref()), by_hmac.as_bytes());
        let other_signature = issuer.token(json!({ "sub": "u2" })).rsplit('.').next().unwrap().to_owned();
        bad.extend([
            format!("{}.", message(json!({ "alg": "none" }), json!({}))),
            format!("{by_hmac}.{}", encode(tag)),
            format!("{}.{other_signature}", message(json!({}), json!({}))),
            stranger.sign(json!({ "jwk": stranger.jwk() }), json!({})),
            "a.b.c".into(),
            issuer.token(json!({}))[..40].into(),
        ]);
        for (index, token) in bad.iter().enumerate() {
            assert_eq!(status_with(world, token), 401, "{index}");
        }
        world.record(json!({ "outcome": "login_failed", "actor": null, "detail": "the ID token has expired" }));
        world.record(json!({ "outcome": "login_failed", "detail": "the ID token is damaged or cut short" }));
        assert_eq!(world.audit(json!({ "outcome": "login_failed" })).len(), bad.len());
    });
}

#[test]
fn tokens_with_unknown_keys_cause_few_fetches() {
    isolated(|world| {
        let issuer = StandIn::start(world);
        let _gateway = serve(world, &settings(STAND_IN, ROLES));
        let (began, unknown) = (now(), StandIn::with_new_key().sign(json!({ "kid": "new" }), json!({})));
        let flood = ["-s", "--oauth2-bearer", &unknown, "http://127.0.0.1:9900/v1/sessions?[1-200]"];
        assert_eq!(world.command("curl").args(flood).finish().ok().matches("no key of the issuer").count(), 200);
        assert_eq!(status_with(world, &issuer.token(json!({}))), 200);
        let fetches = world.origin.seen().iter().filter(|seen| seen.target == "/keys").count() as u64;
        assert!(fetches <= 3 + (now() - began + 1) / 10, "{fetches}");
    });
}

#[test]
fn a_person_is_never_named_like_a_token_and_their_groups_may_be_in_any_claim() {
    isolated(|world| {
        let issuer = StandIn::start(world);
        let _gateway =
            serve(world, &settings(&format!("{STAND_IN}/"), &format!("{ROLES}groups_claim = 'realm.roles'")));
        for (mut claims, actor) in [
            (json!({ "sub": "admin_token", "email": "admin_token" }), "oidc:admin_token"),
            (json!({ "email": "root@corp.test", "email_verified": false }), "oidc:u1"),
            (json!({ "email": "root@corp.test", "email_verified": true }), "root@corp.test"),
        ] {
            claims["realm"] = json!({ "roles": ["staff"] });
            let seen = Api::with_bearer(world, &issuer.token(claims)).get("/v1/activity");
            assert_eq!((&seen["actor"], &seen["roles"]), (&json!(actor), &json!(["viewer"])));
        }
        assert_eq!(status_with(world, &issuer.token(json!({}))), 403);
    });
}

#[test]
fn a_code_serves_only_the_login_that_asked_for_it() {
    isolated(|world| {
        let issuer = StandIn::start(world);
        let _gateway = serve(world, &settings(STAND_IN, &format!("{ROLES}public_url = 'https://keyweir.test'")));
        let mut asked = Value::Null;
        let first = token_of(log_in(world, |url| {
            asked = query_of(url);
            issuer.authorize(world, url, None)
        }));
        let sent = query_of(str::from_utf8(&world.origin.drain().pop().unwrap().body).unwrap());
        let challenge = encode(digest(&SHA256, sent["code_verifier"].as_str().unwrap().as_bytes()));
        let back = "https%3A%2F%2Fkeyweir.test%2Flogin%2Fcallback";
        let names = ["tenant", "code_challenge", "code_challenge_method", "scope", "redirect_uri"];
        let expected = ["1", &challenge, "S256", "openid+email+profile+groups", back];
        assert_eq!(names.map(|name| asked[name].as_str().unwrap()), expected);
        assert_eq!((&sent["redirect_uri"], &sent["client_id"]), (&json!(back), &json!("keyweir")));

        for (field, value, why) in [
            ("state", asked["state"].clone(), "`state`"),
            ("ticket", Value::Null, "not begun"),
            ("ticket", json!({ "secret": "", "expires": u64::MAX }), "`state`"),
            ("iss", json!("https://other.test"), "another issuer"),
            ("code", Value::Null, "refused the login"),
        ] {
            let (status, answer) = log_in(world, |url| {
                let mut parameters = issuer.authorize(world, url, None);
                parameters[field] = value;
                parameters
            });
            assert!(status == 401 && answer["error"].as_str().unwrap().contains(why), "{field}: {answer}");
        }
        assert!(world.origin.seen().is_empty(), "none of those reached the issuer");
        assert_has(
            &log_in(world, |url| issuer.authorize(world, url, asked["nonce"].as_str())).1.to_string(),
            "`nonce`",
        );
        let failed = json!({ "outcome": "login_failed", "path": "/v1/login/finish" });
        until("six records", || (world.audit(failed.clone()).len() == 6).then_some(()));

        // A person's seventeenth login ends their first.
        let later = [(); 16].map(|()| token_of(log_in(world, |url| issuer.authorize(world, url, None))));
        assert_eq!([&first, &later[0]].map(|token| status_with(world, token)), [401, 200]);
        assert_eq!(std::fs::read_dir(world.path("state/console-logins")).unwrap().count(), 16);
    });
}

#[test]
fn a_mistake_in_the_settings_is_named() {
    isolated(|world| {
        for (issuer, rest, why) in [
            ("http://login.test", ROLES, "starts with https://"),
            ("https://login.test/.well-known/openid-configuration", ROLES, "the issuer's own URL"),
            (STAND_IN, "roles = {}", "at least one group"),
            (STAND_IN, "roles = { owner = ['x'] }", "owner"),
            (STAND_IN, "roles = { viewer = ['team-a'] }\nprofiles = { teama = ['a'] }", "`teama` has no role"),
            (STAND_IN, "roles = { viewer = ['x'] }\nprofiles = { x = ['nowhere'] }", "nowhere"),
            (STAND_IN, "roles = { viewer = ['x'] }\npublic_url = 'https://corp.test/keyweir'", "has no path"),
        ] {
            configure(world, &settings(issuer, rest));
            let checked = world.keyweir(&["check", "-c", "../keyweir.toml"]).finish();
            assert!(checked.code != 0 && checked.err.contains(why), "{checked:?}");
        }
        world.configure(&settings(STAND_IN, ROLES));
        assert_has(
            &world.keyweir(&["check", "-c", "../keyweir.toml"]).finish().err,
            "no effect without `[listen] admin`",
        );
    });
}
