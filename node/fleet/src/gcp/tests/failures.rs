//! Failures, and the messages that the operator gets.

use serde_json::{Value, json};

use super::responses::error;
use super::{Cloud, LAUNCH};
use crate::GcpSettings;
use crate::mock::{MockServer, Reply, Request, Service, TEAM, fails, reply};

#[tokio::test]
async fn retries_create_nothing_twice() {
    let cloud = Cloud::new().await;
    cloud.google.become_flaky();
    cloud.start(&LAUNCH).await.unwrap();
    assert_eq!((cloud.billed(), cloud.google.state().operations.len()), ([1, 2, 0], 4));
    cloud.machine(&LAUNCH).delete().await.unwrap();
    assert_eq!(cloud.billed(), [0; 3]);
}

#[tokio::test]
async fn a_403_is_retried_if_it_is_a_rate_limit_and_reported_if_it_is_a_permission() {
    let cloud = Cloud::new().await;
    let denied = error(403, "forbidden", "Required 'compute.firewalls.create' permission");
    cloud.google.state().refuse = Some(("firewalls", denied));
    fails(cloud.start(&LAUNCH).await, &["gcp cannot start umbra-", "firewalls.create", "grant"]);
    assert_eq!(cloud.billed(), [0; 3]);

    cloud.google.state().refuse = Some(("firewalls", error(403, "rateLimitExceeded", "")));
    cloud.start(&LAUNCH).await.unwrap();
}

#[tokio::test]
async fn a_failed_operation_says_what_to_do_and_what_it_leaves_is_listed() {
    let cloud = Cloud::new().await;
    for (status, code, advice) in
        [(403, "QUOTA_EXCEEDED", "more quota"), (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "no room")]
    {
        let message = format!("Not\u{1b}[2J\nwith '{}'.", *LAUNCH.ticket.encode());
        cloud.google.state().fail = Some(("instances", error(status, code, message)));
        fails(cloud.start(&LAUNCH).await, &["with '[ticket]'.", advice]);
        assert_eq!(cloud.listed().await, [false]);
    }
    cloud.start(&LAUNCH).await.unwrap();
    assert_eq!(cloud.billed(), [1, 2, 0]);
}

#[tokio::test]
async fn an_image_that_failed_leaves_no_upload_and_is_made_again() {
    let cloud = Cloud::new().await;
    cloud.google.state().fail = Some(("images", error(400, "INVALID_IMAGE", "Not an image")));
    fails(cloud.start(&LAUNCH).await, &["Not an image"]);
    assert_eq!(cloud.billed(), [0; 3]);

    let image = cloud.google.state().operations[0].target.clone();
    cloud.google.state().resources.insert(image, json!({"status": "FAILED"}));
    cloud.start(&LAUNCH).await.unwrap();
    assert_eq!(cloud.only("images")["status"], "READY");
}

#[tokio::test]
async fn an_operation_or_an_upload_that_never_ends_is_given_up() {
    let cloud = Cloud::new().await;
    cloud.google.state().storage.chunks_to_lose = usize::MAX;
    fails(cloud.start(&LAUNCH).await, &["no progress"]);
    cloud.google.state().storage.chunks_to_lose = 0;
    cloud.google.state().delay = 1 << 20;
    fails(cloud.start(&LAUNCH).await, &["is not done after 900 s", "again"]);
}

#[tokio::test]
async fn a_failed_update_leaves_the_old_instance_running() {
    let mut cloud = Cloud::new().await;
    cloud.start(&LAUNCH).await.unwrap();
    let before = cloud.only("instances");
    let mut next = LAUNCH.grown();
    next.image = "umbra-1.0.rc".parse().unwrap();
    std::fs::write(cloud.folder.path().join("disk"), "cut short").unwrap();
    fails(cloud.start(&next).await, &["cannot be packed"]);
    cloud.settings.as_object_mut().unwrap().remove("bucket");
    fails(cloud.start(&next).await, &["no dev image of umbra-1.0.rc", "set `bucket`"]);
    std::fs::remove_file(cloud.folder.path().join("disk")).unwrap();
    fails(cloud.start(&next).await, &["nor is its boot disk here"]);
    next.size.cpus = Some(177);
    fails(cloud.start(&next).await, &["177 processors", "`machine-type`"]);
    assert_eq!(cloud.only("instances"), before);
}

#[tokio::test]
async fn an_expired_token_is_replaced_and_a_refused_one_is_not_shown() {
    let cloud = Cloud::new().await;
    let machine = cloud.machine(&LAUNCH);
    machine.start(&LAUNCH.spec()).await.unwrap();
    cloud.google.state().token = "second-token".into();
    assert!(!fails(machine.stop().await, &["401", "sign in again"]).contains("first-token"));
    assert_eq!(machine.fault().await, None);

    std::fs::write(cloud.folder.path().join("token"), "second-token").unwrap();
    machine.stop().await.unwrap();
    assert_eq!(cloud.only("instances")["status"], "TERMINATED");
}

#[tokio::test]
async fn a_token_command_gets_no_shell_and_its_output_is_never_shown() {
    let mut cloud = Cloud::new().await;
    for (command, expected) in [
        ("echo hush; echo hush", "did not print one token"),
        ("true hush", "did not print one token"),
        ("yes hush", "`yes`"),
        ("sh -c 'echo hush; echo log in >&2; exit 3'", "log in"),
        ("/no/such/program hush", "cannot be run"),
        ("echo 'hush", "check its quotes"),
    ] {
        cloud.settings["token-command"] = command.into();
        let message = fails(cloud.settings().machines(&TEAM).await, &[expected, "`token-command`"]);
        assert!(!format!("{message} {:?}", cloud.settings()).contains("hush"), "{message}");
    }
}

#[tokio::test]
async fn an_endpoint_that_is_not_googles_is_reported_within_bounds() {
    struct Always(u16, Value);
    impl Service for Always {
        fn respond(&mut self, _: &Request) -> Reply {
            let mut reply = reply(self.0, &self.1);
            reply.headers_mut().insert("location", "/elsewhere".parse().unwrap());
            reply
        }
    }
    let mut cloud = Cloud::new().await;
    for (status, body, message) in [
        (200, json!("a page"), "cannot be read"),
        (302, json!("moved"), "HTTP 302"),
        (503, json!("busy ".repeat(999)), "try again later"),
    ] {
        cloud.settings["endpoint"] = MockServer::of(Always(status, body)).await.endpoint.into();
        assert!(fails(cloud.settings().machines(&TEAM).await, &[message]).len() < 800);
    }
}

#[tokio::test]
async fn responses_lists_and_tokens_are_accepted_up_to_their_limits() {
    /// Serves lists of empty pages. The fields are the number of pages and each page's size.
    struct Lists(usize, usize);
    impl Service for Lists {
        fn respond(&mut self, request: &Request) -> Reply {
            let page: usize = request.query.get("pageToken").map_or(1, |it| it.parse().unwrap());
            let next = (page < self.0).then(|| (page + 1).to_string());
            let mut body = json!({"nextPageToken": next, "padding": ""});
            body["padding"] = "x".repeat(self.1 - body.to_string().len()).into();
            reply(200, &body)
        }
    }
    let mut cloud = Cloud::new().await;
    cloud.settings.as_object_mut().unwrap().remove("bucket");
    for (lists, token, refusal) in [
        (Lists(200, 100), 10, None),
        (Lists(usize::MAX, 100), 10, Some("after 200 pages")),
        (Lists(1, 8 << 20), 16 << 10, None),
        (Lists(1, 16 << 20), 10, Some("over 8 MiB")),
        (Lists(1, 100), 16 << 20, Some("more than 16 KiB")),
    ] {
        cloud.settings["endpoint"] = MockServer::of(lists).await.endpoint.into();
        cloud.settings["token-command"] = format!("printf %0{token}d 0").into();
        match (cloud.settings().machines(&TEAM).await, refusal) {
            (listed, Some(message)) => drop(fails(listed, &[message])),
            (listed, None) => assert!(listed.unwrap().is_empty()),
        }
    }
}

#[test]
fn settings_take_every_listed_key_and_nothing_that_would_misdirect_a_token() {
    let with = |key: &str, value: &str| {
        let mut settings = json!({"project": "example.com:acme", "zone": "us-central1-a"});
        settings[key] = value.into();
        serde_json::from_value::<GcpSettings>(settings).is_ok()
    };
    for (key, _) in GcpSettings::KEYS {
        let value = if key.ends_with("endpoint") { "https://api.test" } else { "a" };
        assert!(with(key, value), "{key}");
    }
    assert!(with("endpoint", "http://[::1]:1") && with("endpoint", "http://localhost:1/below"));
    for endpoint in ["http://api.test", "http://localhost.test", "https://a:b@api.test", "api.test"]
    {
        assert!(!with("endpoint", endpoint), "{endpoint}");
    }
    assert!(!with("zone", "../b") && !with("project", "") && !with("colour", "red"));
}
