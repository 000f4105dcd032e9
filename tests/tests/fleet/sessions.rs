//! Any gateway serves any session, until any gateway ends it.

use super::*;

pub const OTHER: &str = "[providers.other]\nhosts = ['other.test']\nallow = ['GET /**']\nsecret = 'env:OTHER_KEY'\n\
    inject = ['bearer']\nenv = ['OTHER_KEY']\n";

#[test]
fn any_gateway_serves_a_session_until_any_revokes_it() {
    isolated(|world| {
        let _database = database(world);
        let [one, two] = fleet(world, &format!("{ANTHROPIC}{OPEN_SITE}"));
        let session = one.create(json!({ "name": "task" }));
        assert_eq!([verdict(&mut two.ask(&session, 1)), verdict(&mut one.ask(&session, 1))], ["200", "200"]);
        assert!(world.origin.drain().iter().all(|seen| seen.header("x-api-key") == ANTHROPIC_KEY));
        let shown = two.get("/v1/sessions/task");
        assert_eq!((&shown["ca_pem"], &shown["placeholders"]), (&session["ca_pem"], &session["placeholders"]));
        assert_eq!(std::fs::read_to_string(shown["ca_file"].as_str().unwrap()).unwrap(), session["ca_pem"]);
        assert_eq!(two.api("POST /v1/sessions", json!({ "name": "task" })).0, 409);

        let _gate = gated(world, "/held", |_| reply(200, &[], ""));
        let under_way = one.curl(&session, "https://site.test/held").background();
        wait_for_requests(world, 1);
        assert_eq!(two.revoke("task"), 204);
        assert_eq!(verdict_of(under_way), "000");
        one.record(json!({ "event": "response", "outcome": "revoked" }));
        assert_eq!(verdict(&mut one.curl(&session, "http://site.test/")), "407 unknown_session");
        assert_eq!(one.get("/v1/sessions/task?ended=true")["outcome"], "revoked");
        assert_eq!(one.get("/v1/sessions?ended=true&name=task").as_array().unwrap().len(), 1);

        let again = two.create(json!({ "name": "task" }));
        assert_eq!([verdict(&mut one.curl(&again, SITE)), verdict(&mut one.curl(&session, SITE))], ["200", "000"]);
    });
}

#[test]
fn a_revocation_is_found_even_when_its_notification_is_lost() {
    isolated(|world| {
        let database = database(world);
        let [one, two] = fleet(world, OPEN_SITE);
        let without_notify = "DO $$ BEGIN EXECUTE replace(pg_get_functiondef('keyweir.note_session_change'::regproc), \
            'keyweir_sessions', 'nobody'); END $$";
        database.sql(DATABASE, without_notify);
        // A login that is not known makes the gateway ask at once.
        let session = one.create(json!({ "name": "task" }));
        assert_eq!(verdict(&mut two.curl(&session, SITE)), "200");
        assert_eq!(one.revoke("task"), 204);
        until("the revocation", || (verdict(&mut two.curl(&session, SITE)) == "000").then_some(()));
    });
}

#[test]
fn gateways_that_race_make_one_session_and_record_one_expiry() {
    isolated(|world| {
        let _database = database(world);
        let nodes = fleet::<3>(world, OPEN_SITE);
        let request = json!({ "name": "task", "ttl": "6s", "labels": { "ticket": "42" } });
        let mut answers = std::thread::scope(|scope| {
            let asking = nodes.each_ref().map(|node| scope.spawn(|| node.api("POST /v1/sessions", request.clone())));
            asking.map(|thread| thread.join().unwrap())
        });
        answers.sort_by_key(|(status, _)| *status);
        assert_eq!(answers.each_ref().map(|(status, _)| *status), [200, 200, 201], "{answers:?}");
        assert!(answers.iter().all(|(_, session)| session["ca_pem"] == answers[0].1["ca_pem"]));

        for node in &nodes {
            until("the expiry", || (node.get("/v1/sessions") == json!([])).then_some(()));
        }
        let expiries = || nodes.iter().flat_map(|node| node.records(json!({ "outcome": "expired" }))).count();
        assert_eq!(until("its record", || Some(expiries()).filter(|count| *count > 0)), 1);
    });
}

#[test]
fn a_socket_and_an_address_belong_to_the_gateway_that_made_the_session() {
    isolated(|world| {
        let _database = database(world);
        let [mut one, two] = fleet(world, OPEN_SITE);
        let socket = world.path("task.sock");
        let session = one.create(json!({ "name": "task", "socket": socket }));
        one.stop();
        assert_eq!(verdict(&mut two.curl(&session, SITE)), "200");
        two.keyweir(&["reload"]).finish().ok();
        assert!(!socket.exists());

        one.start();
        assert!(socket.exists());
        assert_eq!(two.get("/v1/sessions/task")["gateway"], session["gateway"]);
        assert_eq!(two.revoke("task"), 204);
        until("the socket to go", || (!socket.exists()).then_some(()));
    });
}

#[test]
fn a_standing_session_is_shared_by_the_gateways_that_define_it() {
    isolated(|world| {
        let _database = database(world);
        let with_standing = format!("{OPEN_SITE}[sessions.standing]\n");
        let [one, two] = fleet(world, &with_standing);
        let session = one.get("/v1/sessions/standing");
        assert_eq!(verdict(&mut two.curl(&session, SITE)), "200");

        // A gateway that has never defined it neither serves nor ends it.
        let mut other = Node::new(world, 2, OPEN_SITE);
        other.start();
        assert_eq!([verdict(&mut other.curl(&session, SITE)), verdict(&mut two.curl(&session, SITE))], ["000", "200"]);
        assert_eq!(other.api("POST /v1/sessions", json!({ "name": "standing" })).0, 409);

        one.reload(OPEN_SITE);
        until("its removal", || (verdict(&mut two.curl(&session, SITE)) == "000").then_some(()));
        one.reload(&with_standing);
        assert_eq!(verdict(&mut two.curl(&session, SITE)), "200");

        let changed = format!("{with_standing}labels = {{ round = '2' }}\n");
        other.reload(&changed);
        let successor = other.get("/v1/sessions/standing");
        one.reload(&changed);
        assert_eq!([verdict(&mut one.curl(&successor, SITE)), verdict(&mut one.curl(&session, SITE))], ["200", "000"]);
    });
}

#[test]
fn gateways_that_gain_a_provider_at_once_agree_on_its_placeholders() {
    isolated(|world| {
        let _database = database(world);
        let nodes = fleet::<2>(world, ANTHROPIC);
        let names = ["a", "b", "c", "d"];
        for name in names {
            nodes[0].create(json!({ "name": name }));
        }
        std::thread::scope(|scope| {
            for node in &nodes {
                scope.spawn(|| node.reload(&format!("{ANTHROPIC}{OTHER}")));
            }
        });
        for name in names {
            let [first, second] = nodes.each_ref().map(|node| node.get(&format!("/v1/sessions/{name}")));
            assert!(first["placeholders"]["OTHER_KEY"].is_string());
            assert_eq!(first["placeholders"], second["placeholders"]);
        }
    });
}

#[test]
fn a_retired_process_of_a_takeover_still_obeys_the_fleet() {
    isolated(|world| {
        let _database = database(world);
        let [one, two] = fleet(world, OPEN_SITE);
        let [staying, revoked] = ["staying", "revoked"].map(|name| one.create(json!({ "name": name })));
        let _gate = gated(world, "/held", |_| reply(200, &[], ""));
        let under_way = one.curl(&revoked, "https://site.test/held").background();
        wait_for_requests(world, 1);

        let successor = one.configured(&["serve", "--takeover"]).background();
        until("the takeover", || successor.log().contains("ready").then_some(()));
        assert_eq!(verdict(&mut one.curl(&staying, SITE)), "200");
        assert_eq!(two.revoke("revoked"), 204);
        assert_eq!(verdict_of(under_way), "000");
        assert_eq!(one.create(json!({ "name": "later" }))["gateway"], staying["gateway"]);
    });
}

#[test]
fn a_takeover_onto_another_database_warns_and_can_be_undone() {
    isolated(|world| {
        let database = database(world);
        let [one] = fleet(world, OPEN_SITE);
        let session = one.create(json!({ "name": "task" }));
        let take_over = |url: String| {
            world.write("url", url);
            let successor = one.configured(&["serve", "--takeover"]).background();
            until("the takeover", || successor.log().contains("ready; sessions").then_some(()));
            successor
        };
        let first_url = std::fs::read_to_string(world.path("url")).unwrap();

        let mistaken = take_over(database.create_database("other"));
        assert_has(&mistaken.log(), "the database lacks 1 of the running gateway's sessions, such as `task`");
        assert_eq!(verdict(&mut one.curl(&session, "http://site.test/")), "407 unknown_session");

        let corrected = take_over(first_url.clone());
        assert_eq!(verdict(&mut one.curl(&session, SITE)), "200");
        let unchanged = take_over(first_url);
        assert!(!(corrected.log() + &unchanged.log()).contains("the database lacks"));
    });
}
