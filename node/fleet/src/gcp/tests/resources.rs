//! The mock's validation of each change to a resource, and the change's effect.

use serde_json::{Value, json};

use super::google::{Google, Operation};
use super::responses::{Error, error, missing, require};

impl Google {
    pub(super) fn check(&self, operation: &Operation) -> Result<(), Error> {
        let Operation { verb, target, body, .. } = operation;
        let kind = target.rsplit('/').nth(1).unwrap();
        let Some(resource) = self.resources.get(target) else {
            let is_new = verb == "insert";
            return if is_new { self.check_new(kind, body) } else { Err(missing(target)) };
        };
        match (verb.as_str(), kind) {
            ("insert", _) => Err(error(409, "alreadyExists", format!("'{target}' already exists"))),
            ("delete", "disks") => require(!self.is_attached(target), "a disk in use"),
            ("resize", "disks") => {
                require(gib(&body["sizeGb"]) > gib(&resource["sizeGb"]), "sizeGb")
            }
            ("setMetadata", "instances")
                if body["fingerprint"] != resource["metadata"]["fingerprint"] =>
            {
                Err(error(412, "conditionNotMet", "The fingerprint is not the latest"))
            }
            ("start", "instances") => require(resource["status"] == "TERMINATED", "status"),
            ("delete", _) | ("stop" | "setMetadata", "instances") => Ok(()),
            _ => Err(missing(verb)),
        }
    }

    fn check_new(&self, kind: &str, body: &Value) -> Result<(), Error> {
        let name = text(&body["name"]);
        let is_plain = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        require(is_plain && name.len() <= 63 && !name.ends_with('-'), "name")?;
        match kind {
            "disks" => require(gib(&body["sizeGb"]) >= 10, "sizeGb"),
            "firewalls" => require(body["allowed"][0]["IPProtocol"].is_string(), "allowed"),
            "images" => self.storage.raw_disk(text(&body["rawDisk"]["source"])).map(drop),
            "instances" => self.check_instance(body),
            _ => Err(missing(kind)),
        }
    }

    fn check_instance(&self, body: &Value) -> Result<(), Error> {
        let boot = &body["disks"][0];
        let state = &body["disks"][1];
        let find = |path: &str| self.resources.get(path).ok_or_else(|| missing(path));
        let image = find(text(&boot["initializeParams"]["sourceImage"]))?;
        require(image["status"] == "READY", "sourceImage")?;
        for feature in ["UEFI_COMPATIBLE", "GVNIC", "TDX_CAPABLE"] {
            let features = image["guestOsFeatures"].as_array().unwrap();
            require(features.contains(&json!({"type": feature})), feature)?;
        }
        require(text(&body["machineType"]).contains("/c3-standard-"), "machineType")?;
        require(body["scheduling"]["onHostMaintenance"] == "TERMINATE", "onHostMaintenance")?;
        require(body["networkInterfaces"][0]["nicType"] == "GVNIC", "nicType")?;
        require(boot["interface"] == "NVME" && state["interface"] == "NVME", "interface")?;
        require(gib(&boot["initializeParams"]["diskSizeGb"]) >= 10, "diskSizeGb")?;
        for disk_type in
            [&boot["initializeParams"]["diskType"], &find(text(&state["source"]))?["type"]]
        {
            require(text(disk_type).ends_with("/diskTypes/pd-balanced"), "diskType")?;
        }
        require(!self.is_attached(text(&state["source"])), "a disk in use")
    }

    pub(super) fn apply(&mut self, Operation { verb, target, body, .. }: &Operation) {
        let now = self.now;
        let is_instance = target.contains("/instances/");
        let boot_disk = target.replace("/instances/", "/disks/");
        if verb == "delete" {
            let gone = self.resources.remove(target).unwrap();
            for disk in gone["disks"].as_array().into_iter().flatten() {
                if disk["autoDelete"] == true {
                    self.resources.remove(text(&disk["source"]));
                }
            }
            return;
        }
        let zone = format!("https://compute.test/zones/{}", target.split('/').nth(1).unwrap());
        if verb == "insert" && is_instance {
            let image = &body["disks"][0]["initializeParams"]["sourceImage"];
            let disk = json!({"name": body["name"], "zone": zone, "sourceImage": image});
            self.resources.entry(boot_disk.clone()).or_insert(disk);
        }
        let resource = self.resources.entry(target.clone()).or_insert_with(|| body.clone());
        match verb.as_str() {
            "insert" => {
                resource["id"] = now.into();
                resource["zone"] = zone.into();
                resource["status"] = "READY".into();
            }
            "resize" => resource["sizeGb"] = body["sizeGb"].clone(),
            "setMetadata" => resource["metadata"] = body.clone(),
            _ => {}
        }
        if is_instance {
            resource["disks"][0]["source"] = boot_disk.into();
            resource["metadata"]["fingerprint"] = now.to_string().into();
            let (status, address) = match verb.as_str() {
                "insert" | "start" => ("RUNNING", json!(format!("192.0.2.{}", 10 + now % 240))),
                "stop" => ("TERMINATED", Value::Null),
                _ => return,
            };
            resource["status"] = status.into();
            resource["networkInterfaces"][0]["accessConfigs"][0]["natIP"] = address;
        }
    }

    fn is_attached(&self, disk: &str) -> bool {
        let disks = self.resources.values().filter_map(|it| it["disks"].as_array()).flatten();
        disks.map(|it| text(&it["source"])).any(|source| source == disk)
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn gib(value: &Value) -> u64 {
    text(value).parse().unwrap_or_default()
}
