BEGIN TRANSACTION;
CREATE TABLE abandoned (
	id VARCHAR(255) NOT NULL, 
	noted_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE changes (
	revision BIGINT NOT NULL, 
	position INTEGER NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (revision, position)
);
INSERT INTO "changes" VALUES(1,0,'policy','{"version":1,"aggregates":{"gpu":{"hosts":["a","b"],"stack":"default"}}}');
INSERT INTO "changes" VALUES(1,1,'hosts','{"name":"a","declared":{"name":"a","inventory":{"VCPU":{"total":8}},"topology":{"rack":"ra"}}}');
INSERT INTO "changes" VALUES(1,2,'hosts','{"name":"b","declared":{"name":"b","inventory":{"VCPU":{"total":8}},"topology":{"rack":"rb"}}}');
INSERT INTO "changes" VALUES(1,3,'hosts','{"name":"ceph","declared":{"name":"ceph","inventory":{"DISK_GB":{"total":100}},"shares_with":["gpu"]}}');
INSERT INTO "changes" VALUES(2,0,'claimed','{"id":"5d0050b5-3d23-45fc-89ea-625379eff0cd","instance_uuid":"w1","host":"a","allocations":{"a":{"VCPU":6000},"ceph":{"DISK_GB":40000}},"starts_at":1798213654.92472,"expires_at":2798213654.92472,"aggregate":"gpu","project_id":"ml","revision":1,"origin":"{\"instance\":{\"uuid\":\"w1\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"vcpus\":6,\"root_gb\":40},\"image_properties\":{},\"project_id\":\"ml\",\"demand\":{\"VCPU\":6000,\"DISK_GB\":40000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[\"a\"],\"group\":{\"name\":\"web\",\"policy\":\"anti-affinity\",\"level\":\"rack\"},\"governed_by\":\"gpu\"},\"fingerprint\":\"bb9581b78b63099668849bf5aa995360\",\"alternates\":[],\"hints\":{},\"warnings\":[]}","group_name":"web"}');
INSERT INTO "changes" VALUES(3,0,'activated','"5d0050b5-3d23-45fc-89ea-625379eff0cd"');
CREATE TABLE choices (
	number BIGINT NOT NULL, 
	instance_uuid VARCHAR(255) NOT NULL, 
	body TEXT, 
	ended_after BIGINT, 
	PRIMARY KEY (number, instance_uuid)
);
INSERT INTO "choices" VALUES(1,'w1','{"host":"a","funnel":[{"stage":"aggregate","dropped":0,"left":2},{"stage":"force_hosts","dropped":1,"left":1},{"stage":"disabled","dropped":0,"left":1},{"stage":"down","dropped":0,"left":1},{"stage":"group: level","dropped":0,"left":1},{"stage":"group","dropped":0,"left":1},{"stage":"capacity: VCPU","dropped":0,"left":1},{"stage":"capacity: DISK_GB","dropped":0,"left":1},{"stage":"capacity: whole node","dropped":0,"left":1}],"ranked":[{"host":"a","score":0.0,"shares":{"RAMWeigher":0.0}}]}',NULL);
CREATE TABLE claims (
	id VARCHAR(36) NOT NULL, 
	instance_uuid VARCHAR(255) NOT NULL, 
	host VARCHAR(255) NOT NULL, 
	allocations TEXT NOT NULL, 
	starts_at DOUBLE NOT NULL, 
	ends_at DOUBLE, 
	state VARCHAR(16) NOT NULL, 
	expires_at DOUBLE, 
	aggregate VARCHAR(255) NOT NULL, 
	project_id VARCHAR(255), 
	revision BIGINT NOT NULL, 
	origin TEXT NOT NULL, move VARCHAR(16), whole BOOLEAN DEFAULT 0 NOT NULL, group_name VARCHAR(255), 
	PRIMARY KEY (id)
);
INSERT INTO "claims" VALUES('5d0050b5-3d23-45fc-89ea-625379eff0cd','w1','a','{"a": {"VCPU": 6000}, "ceph": {"DISK_GB": 40000}}',1798213654.92472,NULL,'active',NULL,'gpu','ml',1,'{"instance":{"uuid":"w1","index":0,"properties":{},"hints":{},"flavor":{"vcpus":6,"root_gb":40},"image_properties":{},"project_id":"ml","demand":{"VCPU":6000,"DISK_GB":40000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":["a"],"group":{"name":"web","policy":"anti-affinity","level":"rack"},"governed_by":"gpu"},"fingerprint":"bb9581b78b63099668849bf5aa995360","alternates":[],"hints":{},"warnings":[]}',NULL,0,'web');
CREATE TABLE contacts (
	name VARCHAR(255) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
CREATE TABLE decisions (
	number INTEGER NOT NULL, 
	request_id VARCHAR(255) NOT NULL, 
	call_name VARCHAR(32) NOT NULL, 
	project_id VARCHAR(255), 
	decided_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (number)
);
INSERT INTO "decisions" VALUES(1,'req-7551ec23-4c10-4a69-974f-807a8f4233c0','select_destinations','ml',1.79821365492561721808e+09,'{"request_id":"req-7551ec23-4c10-4a69-974f-807a8f4233c0","call":"select_destinations","decided_at":1798213654.9256172,"project_id":"ml","policy_version":1,"request":{"flavor":{"vcpus":6,"root_gb":40},"instances":[{"uuid":"w1"}],"project_id":"ml","group":{"name":"web","policy":"anti-affinity","level":"rack"},"force_hosts":["a"]},"aggregate":"gpu","stack":"default","draw":"3ed995a6-6005-406b-bd66-3ec3a1036333 1"}');
CREATE TABLE head (
	ledger_id VARCHAR(36) NOT NULL, 
	revision BIGINT NOT NULL, 
	oldest_usable_format INTEGER NOT NULL, 
	PRIMARY KEY (ledger_id)
);
INSERT INTO "head" VALUES('e6e91279-b4ae-4a1c-ab99-64221f3574f6',3,3);
CREATE TABLE hosts (
	name VARCHAR(255) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hosts" VALUES('a','{"name":"a","declared":{"name":"a","inventory":{"VCPU":{"total":8}},"topology":{"rack":"ra"}}}');
INSERT INTO "hosts" VALUES('b','{"name":"b","declared":{"name":"b","inventory":{"VCPU":{"total":8}},"topology":{"rack":"rb"}}}');
INSERT INTO "hosts" VALUES('ceph','{"name":"ceph","declared":{"name":"ceph","inventory":{"DISK_GB":{"total":100}},"shares_with":["gpu"]}}');
CREATE TABLE policies (
	version INTEGER NOT NULL, 
	applied_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, author VARCHAR(255), summary TEXT, host_edits TEXT, 
	PRIMARY KEY (version)
);
INSERT INTO "policies" VALUES(1,1.79821365490410232544e+09,'{"version":1,"aggregates":{"gpu":{"hosts":["a","b"],"stack":"default"}}}',NULL,'apply: aggregates.gpu, hosts.a, hosts.b, hosts.ceph','{"a":[null,{"name":"a","inventory":{"VCPU":{"total":8}},"topology":{"rack":"ra"}}],"b":[null,{"name":"b","inventory":{"VCPU":{"total":8}},"topology":{"rack":"rb"}}],"ceph":[null,{"name":"ceph","inventory":{"DISK_GB":{"total":100}},"shares_with":["gpu"]}]}');
CREATE TABLE workers (
	name VARCHAR(255) NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
CREATE INDEX decisions_by_request ON decisions (request_id);
CREATE INDEX choices_by_instance ON choices (instance_uuid);
COMMIT;
