//! What goes wrong, and what the operator is told.

use serde_json::{Value, json};

use super::{Cloud, launch};
use crate::GcpSettings;
use crate::stand_in::{Reply, Request, Service, StandIn, TEAM, fails, reply};

#[tokio::test]
async fn busy_answers_and_lost_ones_make_nothing_twice() {
    let cloud = Cloud::new().await;
    let launch = launch(1);
    cloud.google.be_rough();
    cloud.start(&launch).await.unwrap();
    assert_eq!((cloud.billed(), cloud.google.state().operations.len()), ([1, 2, 0], 4));
    cloud.machine(&launch).delete().await.unwrap();
    assert_eq!(cloud.billed(), [0; 3]);
}

#[tokio::test]
async fn a_403_is_retried_if_it_is_a_rate_limit_and_reported_if_it_is_a_permission() {
    let cloud = Cloud::new().await;
    let launch = launch(1);
    let denied = (403, "forbidden", "Required 'compute.firewalls.create' permission".into());
    cloud.google.state().refuse = Some(("firewalls", denied));
    fails(cloud.start(&launch).await, &["gcp cannot start umbra-", "firewalls.create", "grant"]);
    assert_eq!(cloud.billed(), [0; 3]);

    cloud.google.state().refuse = Some(("firewalls", (403, "rateLimitExceeded", String::new())));
    cloud.start(&launch).await.unwrap();
}

#[tokio::test]
async fn a_failed_operation_says_what_to_do_and_what_it_leaves_is_listed() {
    let cloud = Cloud::new().await;
    let launch = launch(1);
    for (status, code, advice) in
        [(403, "QUOTA_EXCEEDED", "more quota"), (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "no room")]
    {
        let said = format!("Not\u{1b}[2J\nwith '{}'.", *launch.ticket.encode());
        cloud.google.state().fail = Some(("instances", (status, code, said)));
        fails(cloud.start(&launch).await, &["with '[ticket]'.", advice]);
        assert_eq!(cloud.listed().await, [false]);
    }
    cloud.start(&launch).await.unwrap();
    assert_eq!(cloud.billed(), [1, 2, 0]);
}

#[tokio::test]
async fn an_image_that_failed_leaves_no_upload_and_is_made_again() {
    let cloud = Cloud::new().await;
    let launch = launch(1);
    cloud.google.state().fail = Some(("images", (400, "INVALID_IMAGE", "Not an image".into())));
    fails(cloud.start(&launch).await, &["Not an image"]);
    assert_eq!(cloud.billed(), [0; 3]);

    let image = cloud.google.state().operations[0].target.clone();
    cloud.google.state().resources.insert(image, json!({"status": "FAILED"}));
    cloud.start(&launch).await.unwrap();
    assert_eq!(cloud.only("images")["status"], "READY");
}

#[tokio::test]
async fn an_operation_or_an_upload_that_never_ends_is_given_up() {
    let cloud = Cloud::new().await;
    let launch = launch(1);
    cloud.google.state().storage.forgets = usize::MAX;
    fails(cloud.start(&launch).await, &["no progress"]);
    cloud.google.state().storage.forgets = 0;
    cloud.google.state().slowness = 1 << 20;
    fails(cloud.start(&launch).await, &["is not done after 900 s", "again"]);
}

#[tokio::test]
async fn an_order_that_cannot_be_met_leaves_the_old_instance_running() {
    let mut cloud = Cloud::new().await;
    let launch = launch(1);
    cloud.start(&launch).await.unwrap();
    let before = cloud.only("instances");
    let mut next = launch.grown();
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
    let launch = launch(1);
    let machine = cloud.machine(&launch);
    machine.start(&launch.order()).await.unwrap();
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
    for (command, said) in [
        ("echo hush; echo hush", "did not print one token"),
        ("true hush", "did not print one token"),
        ("yes hush", "`yes`"),
        ("sh -c 'echo hush; echo log in >&2; exit 3'", "log in"),
        ("/no/such/program hush", "cannot be run"),
        ("echo 'hush", "check its quotes"),
    ] {
        cloud.settings["token-command"] = command.into();
        let message = fails(cloud.settings().machines(&TEAM).await, &[said, "`token-command`"]);
        assert!(!format!("{message} {:?}", cloud.settings()).contains("hush"), "{message}");
    }
}

#[tokio::test]
async fn an_endpoint_that_is_not_googles_is_reported_within_bounds() {
    struct Always(u16, Value);
    impl Service for Always {
        fn answer(&mut self, _: &Request) -> Reply {
            let mut reply = reply(self.0, &self.1);
            reply.headers_mut().insert("location", "/elsewhere".parse().unwrap());
            reply
        }
    }
    let mut cloud = Cloud::new().await;
    for (status, body, said) in [
        (200, json!("a page"), "cannot be read"),
        (302, json!("moved"), "HTTP 302"),
        (503, json!("busy ".repeat(999)), "try again later"),
    ] {
        cloud.settings["endpoint"] = StandIn::of(Always(status, body)).await.endpoint.into();
        assert!(fails(cloud.settings().machines(&TEAM).await, &[said]).len() < 800);
    }
}

#[tokio::test]
async fn answers_lists_and_tokens_are_taken_up_to_their_limits() {
    /// Lists of so many empty pages, each of so many bytes.
    struct Lists(usize, usize);
    impl Service for Lists {
        fn answer(&mut self, request: &Request) -> Reply {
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
        cloud.settings["endpoint"] = StandIn::of(lists).await.endpoint.into();
        cloud.settings["token-command"] = format!("printf %0{token}d 0").into();
        match (cloud.settings().machines(&TEAM).await, refusal) {
            (listed, Some(words)) => drop(fails(listed, &[words])),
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
        assert!(
            with(key, if key.ends_with("endpoint") { "https://api.test" } else { "a" }),
            "{key}"
        );
    }
    assert!(with("endpoint", "http://[::1]:1") && with("endpoint", "http://localhost:1/below"));
    for endpoint in ["http://api.test", "http://localhost.test", "https://a:b@api.test", "api.test"]
    {
        assert!(!with("endpoint", endpoint), "{endpoint}");
    }
    assert!(!with("zone", "../b") && !with("project", "") && !with("colour", "red"));
}
