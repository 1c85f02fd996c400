//! Real clients' protocols pass unchanged through the forwarder, the mesh and the gateway.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use http::{Response, Version};
use http_body_util::BodyExt;

use crate::harness::origin::{Origin, whole};
use crate::harness::*;

/// These share one sandbox, because starting it costs more than any of them.
#[test]
fn http_large_bodies_and_raw_tcp_pass_unchanged() {
    let home = Home::up();
    every_pairing_of_http_versions_works_over_pooled_connections(&home);
    large_bodies_arrive_whole_in_both_directions(&home);
    a_tcp_rule_carries_a_server_that_speaks_first_and_a_client_that_half_closes(&home);
}

fn every_pairing_of_http_versions_works_over_pooled_connections(home: &Home) {
    for (name, http2, spoken) in [("old", false, Version::HTTP_11), ("new", true, Version::HTTP_2)]
    {
        let origin = Origin::answering(http2, |seen| {
            let response = Response::builder()
                .status(418)
                .header("set-cookie", "a=1")
                .header("set-cookie", "b=2");
            response.body(whole(seen.body.clone())).unwrap()
        });
        let host = format!("{name}.example.test");
        let rules = format!(
            r#"allowed_destinations = [{{ host = "{host}", ports = [443, 8443] }}, {{ host = "{host}", scheme = "http" }}]"#
        );
        home.attach(name, &format!("{rules}\n{}", origin.listed_as(&host)));
        for client in ["--http1.0", "--http1.1", "--http2", "--http2 -x 198.18.0.1:3128"] {
            let response = home.curl(&format!("{client} -X PATCH -d body -H 'X-Twice: 1' -H 'X-Twice: 2' 'https://{host}/a%20b?c=%2F&d'"));
            response
                .to_lowercase()
                .has(" 418 ")
                .has("set-cookie: a=1")
                .has("set-cookie: b=2")
                .has("\r\n\r\nbody");
            let seen = origin.last();
            assert_eq!((seen.line.as_str(), seen.version), ("PATCH /a%20b?c=%2F&d", spoken));
            assert_eq!(seen.headers.get_all("x-twice").iter().count(), 2);
            assert_eq!(seen.connection, 0, "{client}");
        }
        for other in [
            format!("https://{host}:8443/"),
            format!("http://{host}/"),
            format!("-x 198.18.0.1:3128 http://{host}/"),
            format!("-I https://{host}/"),
        ] {
            home.curl(&other).has(" 418 ");
        }
    }
}

fn large_bodies_arrive_whole_in_both_directions(home: &Home) {
    let origin = Origin::serving(true, async |request, _| {
        Response::new(request.into_body().map_err(|_| unreachable!()).boxed())
    });
    let rules = format!("{ALLOW}\n{}", origin.listed_as(HOST));
    home.attach("large", &rules.replace(HOST, "large.example.test"));
    let script = "head -c 48M /dev/urandom > sent
        curl -sS --http2 -T sent https://large.example.test/ | cmp - sent
        curl -sS --http1.1 -T - http://large.example.test/ < sent | cmp - sent";
    home.sh(script).ok();
    let sent = column(&home.json("traffic-logs --limit 2"), "bytes_out");
    assert_eq!(sent, vec![(48 << 20).to_string(); 2]);
}

fn a_tcp_rule_carries_a_server_that_speaks_first_and_a_client_that_half_closes(home: &Home) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let listed = |host| format!("[[private_hosts]]\nhost = \"{host}\"\naddress = \"{address}\"\n");
    // The sandbox dials this IP address, and the gateway maps it to the listener.
    home.attach("work", &[listed(HOST), listed("198.18.0.77")].concat());
    assert_eq!(read_all(home.connect(5432)), "");
    let refused = home.last_request();
    assert!(refused["scheme"] == "tcp" && refused["decision"] == "blocked", "{refused}");

    home.ok("profile allow work api.example.test --scheme tcp --port 5432 --wait");
    let mut client = home.connect(5432);
    let (mut accepted, _) = server.accept().unwrap();
    accepted.write_all(b"ready\n").unwrap();
    read_until(&mut client, "ready\n");
    client.write_all(b"query").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&accepted), "query");
    accepted.write_all(b"answer").unwrap();
    drop(accepted);
    assert_eq!(read_all(client), "answer");
    eventually("the tunnel's bytes are logged", || home.last_request()["bytes_in"] == 12);

    home.ok("profile allow work 198.18.0.77 --scheme tcp --port 5432 --wait");
    home.sh("echo by-address >/dev/tcp/198.18.0.77/5432").ok();
    assert_eq!(read_all(server.accept().unwrap().0), "by-address\n");
}

#[test]
fn the_gateway_leaves_through_a_company_proxy_with_its_credentials_and_ca() {
    let origin = Origin::start();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_address = proxy.local_addr().unwrap();
    let origin_address = origin.address;
    let requests = Arc::new(Mutex::new(Vec::new()));
    let shared = requests.clone();
    // Like a TLS-inspecting proxy, this presents a certificate from its own CA for every host.
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten().take(2) {
            let head = read_until(&mut client, "\r\n\r\n");
            shared.lock().unwrap().push(head.clone());
            if head.contains("denied.example.test") {
                client.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").unwrap();
                continue;
            }
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let onward = TcpStream::connect(origin_address).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), onward.try_clone().unwrap()), (onward, client)]
            {
                std::thread::spawn(move || {
                    std::io::copy(&mut Read::by_ref(&mut from), &mut to).is_ok()
                });
            }
        }
    });
    let home = Home::new();
    home.write("company.pem", &origin.ca);
    home.ok("image build sandbox");
    let roots = home.file("company.pem");
    let home = home
        .with("HTTPS_PROXY", format!("http://me:s3cret@{proxy_address}"))
        .with("NO_PROXY", "none")
        .with("SSL_CERT_FILE", roots.display());
    home.ok("up");
    home.attach("work", r#"allowed_destinations = [{ host = "*.example.test" }]"#);
    home.curl("https://api.example.test/").has(" 200 ");
    requests.lock().unwrap()[0]
        .has("CONNECT api.example.test:443")
        .has("Proxy-Authorization: Basic bWU6czNjcmV0");
    assert_eq!(origin.last().header("proxy-authorization"), None);
    home.curl("https://denied.example.test/")
        .has(" 502 ")
        .has("upstream proxy refused")
        .lacks("s3cret");
}
