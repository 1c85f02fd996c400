//! A mock of Phala Cloud's API. Time is counted in requests.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use aws_lc_rs::error::Unspecified;
use data_encoding::HEXLOWER as HEX;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::mock::{Reply, Request, Service, reply};

/// How long a change takes.
const DELAY: usize = 2;

type Outcome = Result<Value, (u16, &'static str)>;

#[derive(Clone, Default)]
pub(super) struct Phala {
    pub(super) vms: Vec<Vm>,
    /// A field that the service sets in every compose file, whatever it was sent.
    pub(super) forced: Option<(&'static str, Value)>,
    /// What has been provisioned and not yet committed, by its compose hash.
    provisions: Vec<(String, Value)>,
    created: usize,
    now: usize,
}

#[derive(Clone, Default)]
pub(super) struct Vm {
    pub(super) app_id: String,
    /// The request that provisioned it, with each later change.
    pub(super) configuration: Value,
    /// The variables, as the guest decrypts them.
    pub(super) environment: Vec<(String, String)>,
    pub(super) status: &'static str,
    pub(super) boots: usize,
    /// When the change that is under way ends, and in which status.
    change: Option<(usize, &'static str)>,
}

impl Service for Phala {
    fn respond(&mut self, request: &Request) -> Reply {
        self.now += 1;
        for vm in &mut self.vms {
            if let Some((_, status)) = vm.change.take_if(|(end, _)| *end <= self.now) {
                vm.boots += usize::from(status == "running");
                vm.status = status;
            }
        }
        self.vms.retain(|vm| vm.status != "deleted");
        let outcome = match request.path.strip_prefix("/api/v1/") {
            _ if request.header("x-api-key") != "right-key" => {
                return reply(
                    401,
                    &json!({"detail": format!("Invalid API key {}", request.header("x-api-key"))}),
                );
            }
            Some(path) if request.header("x-phala-version") == "2026-01-21" => {
                self.route(path, request)
            }
            _ => Err((404, "Not Found")),
        };
        outcome.map_or_else(
            |(status, why)| reply(status, &json!({"detail": why})),
            |body| reply(200, &body),
        )
    }
}

impl Phala {
    fn route(&mut self, path: &str, request: &Request) -> Outcome {
        let body = request.json();
        match (request.method.as_str(), path) {
            ("GET", "instance-types") => {
                let sizes = [
                    ("tdx.large", 8, 16, false),
                    ("h200.small", 2, 4, true),
                    ("tdx.medium", 2, 4, false),
                    ("tdx.small", 1, 2, false),
                ];
                let items = sizes.map(|(id, vcpu, gib, gpu)| json!({"id": id, "vcpu": vcpu, "memory_mb": gib * 1024, "requires_gpu": gpu}));
                Ok(json!({"result": [{"name": "cpu", "items": items, "total": 4}]}))
            }
            ("GET", "cvms/paginated") => {
                let [page, size] =
                    ["page", "page_size"].map(|it| request.query[it].parse::<usize>().unwrap());
                let items = Vec::from_iter(
                    self.vms.iter().skip((page - 1) * size).take(size).map(Vm::shown),
                );
                Ok(
                    json!({"items": items, "total": self.vms.len(), "page": page, "page_size": size}),
                )
            }
            ("POST", "cvms/provision") => {
                self.check_name(&body)?;
                if body["image"] != "dstack-os" {
                    return Err((400, "The OS image is not available"));
                }
                Ok(self.provision(body))
            }
            ("POST", "cvms") => {
                let configuration = self.committed(&body)?;
                self.check_name(&configuration)?;
                self.created += 1;
                let app_id = format!("{:040}", self.created);
                let change = Some((self.now + DELAY, "running"));
                self.vms.push(Vm {
                    app_id,
                    configuration,
                    status: "processing",
                    change,
                    ..Vm::default()
                });
                Ok(json!({"id": self.created, "status": "processing"}))
            }
            (method, path) => {
                let path = path.strip_prefix("cvms/cvm_").ok_or((404, "Not Found"))?;
                let (id, action) = path.split_once('/').unwrap_or((path, ""));
                let at =
                    self.vms.iter().position(|vm| vm.app_id == id).ok_or((404, "CVM not found"))?;
                self.act(at, method, action, body)
            }
        }
    }

    fn act(&mut self, at: usize, method: &str, action: &str, body: Value) -> Outcome {
        match (method, action) {
            ("GET", "compose_file") => {
                return Ok(self.vms[at].configuration["compose_file"].clone());
            }
            ("POST", "compose_file/provision") => {
                return Ok(self.provision(json!({"compose_file": body})));
            }
            _ if self.vms[at].change.is_some() => return Err((409, "An operation is in progress")),
            _ => {}
        }
        let committed = self.committed(&body);
        let vm = &mut self.vms[at];
        let configuration = &mut vm.configuration;
        let mut target = vm.status;
        match (method, action) {
            ("DELETE", "") => target = "deleted",
            ("POST", "start") => target = "running",
            ("POST", "shutdown" | "stop") => target = "stopped",
            ("PATCH", "compose_file") => {
                configuration["compose_file"] = committed?["compose_file"].take()
            }
            ("PATCH", "os-image") => configuration["image"] = body["os_image_name"].clone(),
            ("PATCH", "resources")
                if body["disk_size"].as_u64() < configuration["disk_size"].as_u64() =>
            {
                return Err((400, "The disk cannot shrink"));
            }
            ("PATCH", "resources") => {
                configuration["instance_type"] = body["instance_type"].clone();
                configuration["disk_size"] = body["disk_size"].clone();
            }
            ("PATCH", "envs") => {
                configuration["compose_file"]["allowed_envs"] = body["env_keys"].clone();
                vm.environment = decrypt(body["encrypted_env"].as_str().unwrap());
            }
            _ => return Err((404, "Not Found")),
        }
        vm.status = "updating";
        vm.change = Some((self.now + DELAY, target));
        Ok(json!({"status": "in_progress"}))
    }

    /// Completes a compose file as Phala does.
    fn provision(&mut self, mut configuration: Value) -> Value {
        let compose = configuration["compose_file"].as_object_mut().unwrap();
        let defaults = json!({
            "pre_launch_script": "#!/bin/bash\necho Phala Cloud Pre-Launch Script", "features": ["kms", "tproxy-net"],
            "public_logs": true, "public_sysinfo": true, "public_tcbinfo": true, "secure_time": false,
            "tproxy_enabled": true, "storage_fs": "zfs", "no_instance_id": false, "key_provider_id": "3059",
        });
        for (name, value) in defaults.as_object().unwrap() {
            compose.entry(name).or_insert(value.clone());
        }
        compose.retain(|_, value| value != "");
        compose.extend(self.forced.clone().map(|(name, value)| (name.into(), value)));
        compose.sort_keys();
        let hash = HEX.encode(&Sha256::digest(configuration["compose_file"].to_string()));
        self.provisions.push((hash.clone(), configuration));
        json!({"app_id": &hash[..40], "compose_hash": hash})
    }

    fn committed(&self, commit: &Value) -> Outcome {
        let found = self.provisions.iter().rfind(|(hash, _)| commit["compose_hash"] == *hash);
        found.map(|(_, configuration)| configuration.clone()).ok_or((400, "No such provision"))
    }

    fn check_name(&self, configuration: &Value) -> Result<(), (u16, &'static str)> {
        let is_taken = self.vms.iter().any(|vm| vm.configuration["name"] == configuration["name"]);
        if is_taken { Err((400, "The name is already in use")) } else { Ok(()) }
    }
}

impl Vm {
    fn shown(&self) -> Value {
        let configuration = &self.configuration;
        json!({
            "id": format!("cvm_{}", self.app_id),
            "name": configuration["name"],
            "app_id": self.app_id,
            "status": self.status,
            "progress": self.change.map(|(_, target)| json!({"target": target})),
            "resource": {"instance_type": configuration["instance_type"], "disk_in_gb": configuration["disk_size"]},
            "os": {"name": configuration["image"]},
            "gateway": {"base_domain": "example.test"},
            "kms_info": {"encrypted_env_pubkey": HEX.encode(key().compute_public_key().unwrap().as_ref())},
        })
    }
}

fn key() -> PrivateKey {
    PrivateKey::from_private_key(&X25519, &[7; 32]).unwrap()
}

fn decrypt(hex: &str) -> Vec<(String, String)> {
    let mut bytes = HEX.decode(hex.as_bytes()).unwrap();
    let (sender, rest) = bytes.split_at_mut(32);
    let (nonce, text) = rest.split_at_mut(12);
    let cipher = |shared: &[u8]| UnboundKey::new(&AES_256_GCM, shared).map(LessSafeKey::new);
    let cipher =
        agree(&key(), UnparsedPublicKey::new(&X25519, sender), Unspecified, cipher).unwrap();
    let nonce = Nonce::try_assume_unique_for_key(nonce).unwrap();
    let plain: Value =
        serde_json::from_slice(cipher.open_in_place(nonce, Aad::empty(), text).unwrap()).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    plain["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (text(&it["key"]), text(&it["value"])))
        .collect()
}
