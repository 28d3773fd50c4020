//! `deploy/kubernetes`, as kustomize builds it.

use serde_json::Value;

use super::node::Node;
use super::{ADMIN_TOKEN, DB_NAME, DB_PASSWORD, DB_USER, Stores, assert_shared, image};
use crate::harness::TestDirectory;
use crate::services::{self, ROOT};

struct Manifests(Vec<Value>);

impl Manifests {
    fn build(overlay: &str) -> Self {
        let directory = TestDirectory::new();
        let mut kustomize = services::command("kustomize", "build --output built", &directory);
        services::run(kustomize.arg(format!("{ROOT}/deploy/kubernetes/{overlay}")));
        let text = std::fs::read_to_string(directory.path("built")).unwrap();
        Self(
            text.split("\n---\n")
                .map(|document| serde_saphyr::from_str(document).unwrap())
                .collect(),
        )
    }

    fn find(&self, kind: &Value, name: &Value) -> &Value {
        let found = self
            .0
            .iter()
            .find(|manifest| manifest["kind"] == *kind && manifest["metadata"]["name"] == *name);
        found.unwrap_or_else(|| panic!("no {kind} is called {name}"))
    }

    /// Returns the `spec` of the autoscaler's target.
    fn workload(&self) -> &Value {
        let targets = self.0.iter().filter_map(|manifest| manifest["spec"].get("scaleTargetRef"));
        let [target] = Vec::from_iter(targets).try_into().unwrap();
        &self.find(&target["kind"], &target["name"])["spec"]
    }

    fn container(&self) -> &Value {
        &self.workload()["template"]["spec"]["containers"][0]
    }

    fn mount_path(&self, volume: &Value) -> &str {
        as_str(&find_by_name(&self.container()["volumeMounts"], volume)["mountPath"])
    }

    fn pod(&self, secret: &[(&str, &str)]) -> Node {
        let mut pod = image::create_container();
        let container = self.container();
        pod.arguments =
            iter_array(&container["args"]).map(|argument| as_str(argument).to_owned()).collect();
        assert_eq!(container["envFrom"][0]["secretRef"]["name"], "tidegate");
        secret.iter().for_each(|(name, value)| pod.set_variable(name, value));
        for variable in iter_array(&container["env"]) {
            let key = &variable["valueFrom"]["secretKeyRef"]["key"];
            let in_secret = || secret.iter().find(|(name, _)| key == name).unwrap().1;
            pod.set_variable(
                as_str(&variable["name"]),
                variable["value"].as_str().unwrap_or_else(in_secret),
            );
        }
        let rules = &self.workload()["template"]["spec"]["volumes"][0];
        let files = &self.find(&"ConfigMap".into(), &rules["configMap"]["name"])["data"];
        for (name, content) in files.as_object().unwrap() {
            pod.write_file(self.mount_path(&rules["name"]), name, as_str(content));
        }
        pod
    }
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn find_by_name<'a>(items: &'a Value, name: &Value) -> &'a Value {
    iter_array(items)
        .find(|item| item["name"] == *name)
        .unwrap_or_else(|| panic!("no {name} in {items}"))
}

#[test]
fn autoscalers_and_services_select_the_pods() {
    for overlay in ["cpu", "prometheus-adapter", "keda"] {
        let manifests = Manifests::build(overlay);
        assert!(manifests.0.iter().all(|manifest| manifest["metadata"]["namespace"] == "tidegate"));
        let workload = manifests.workload();
        for name in [&"tidegate".into(), &workload["serviceName"]] {
            let service = &manifests.find(&"Service".into(), name)["spec"];
            assert_eq!(service["selector"], workload["template"]["metadata"]["labels"]);
            for port in iter_array(&service["ports"]) {
                let target = find_by_name(&manifests.container()["ports"], &port["targetPort"]);
                assert_eq!(target["containerPort"], port["port"]);
            }
        }
    }
}

#[test]
fn two_pods_share_redis_and_postgres_and_pass_their_probes() {
    let stores = Stores::start();
    let manifests = Manifests::build("cpu");
    let (user, name) = (DB_USER.replace('@', "%40"), DB_NAME.replace('/', "%2F"));
    let database = format!("postgres://{user}@127.0.0.1:{}/{name}", stores.postgres.port);
    let secret = [
        ("TIDEGATE_STORE", &*stores.redis.url()),
        ("TIDEGATE_DATABASE", &database),
        ("PGPASSWORD", DB_PASSWORD),
        ("TIDEGATE_ADMIN_TOKEN", ADMIN_TOKEN),
        ("TIDEGATE_CLIENT_TOKENS", "fedcba9876543210fedcba9876543210"),
    ];
    let pods = [(); 2].map(|()| manifests.pod(&secret));
    let [first, second] = pods.each_ref().map(Node::start);
    assert_shared([&first, &second]);

    let container = manifests.container();
    let port = |name: &Value| &find_by_name(&container["ports"], name)["containerPort"];
    assert_eq!(*port(&"grpc".into()), image::get_port(&pods[0], "TIDEGATE_ENVOY_LISTEN"));
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        let request = &container[probe]["httpGet"];
        assert_eq!(*port(&request["port"]), image::get_port(&pods[0], "TIDEGATE_LISTEN"));
        assert_eq!(first.get(as_str(&request["path"])).0, 200);
    }
    let claim = &manifests.workload()["volumeClaimTemplates"][0]["metadata"]["name"];
    pods[0].assert_saves_in(manifests.mount_path(claim), first);
}
