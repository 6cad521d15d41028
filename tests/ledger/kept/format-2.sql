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
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE changes (
	revision BIGINT NOT NULL, 
	position INTEGER NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (revision, position)
);
INSERT INTO "changes" VALUES(1,0,'policy','{"version":1,"flavors":{"odd":{"name":"odd","vcpus":1,"extra_specs":{"resources:VGPU":"some"}}}}');
INSERT INTO "changes" VALUES(1,1,'hosts','{"name":"a","declared":{"name":"a","inventory":{"VCPU":{"total":8}}}}');
INSERT INTO "changes" VALUES(1,2,'hosts','{"name":"b","declared":{"name":"b","inventory":{"VCPU":{"total":8}}}}');
INSERT INTO "changes" VALUES(1,3,'hosts','{"name":"c","declared":{"name":"c","inventory":{"VCPU":{"total":8}}}}');
INSERT INTO "changes" VALUES(2,0,'claimed','{"id":"b3598b98-4de5-4297-b806-8cb030e2876a","instance_uuid":"w1","host":"a","allocations":{"a":{"VCPU":2000}},"starts_at":1798195687.7635949,"expires_at":2798195687.7635946,"aggregate":"default","revision":1,"origin":"{\"instance\":{\"uuid\":\"w1\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"vcpus\":2},\"image_properties\":{},\"project_id\":null,\"demand\":{\"VCPU\":2000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[\"a\"],\"group\":{\"name\":\"web\",\"policy\":\"anti-affinity\"}},\"fingerprint\":\"fd71ca0cdb4ce897983923af1b6b17e1\",\"alternates\":[],\"hints\":{},\"warnings\":[]}","group_name":"web"}');
INSERT INTO "changes" VALUES(3,0,'activated','"b3598b98-4de5-4297-b806-8cb030e2876a"');
INSERT INTO "changes" VALUES(4,0,'claimed','{"id":"fa4854cc-7f1a-46cd-8762-c8472fdc1916","instance_uuid":"w2","host":"b","allocations":{"b":{"VCPU":2000}},"starts_at":1798195687.7780423,"expires_at":2798195687.7780423,"aggregate":"default","revision":3,"origin":"{\"instance\":{\"uuid\":\"w2\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"vcpus\":2},\"image_properties\":{},\"project_id\":null,\"demand\":{\"VCPU\":2000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[\"b\"],\"group\":{\"name\":\"web\",\"policy\":\"anti-affinity\"}},\"fingerprint\":\"f79ef297ed7bf3c928fc2b4c163b909d\",\"alternates\":[],\"hints\":{},\"warnings\":[]}","group_name":"web"}');
INSERT INTO "changes" VALUES(5,0,'activated','"fa4854cc-7f1a-46cd-8762-c8472fdc1916"');
INSERT INTO "changes" VALUES(6,0,'claimed','{"id":"ddfa04c4-0570-4247-a122-ada72536806f","instance_uuid":"w2","host":"c","allocations":{"c":{"VCPU":2000}},"starts_at":1798195687.7860935,"aggregate":"default","revision":5,"origin":"{\"instance\":{\"uuid\":\"w2\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"vcpus\":2},\"image_properties\":{},\"project_id\":null,\"demand\":{\"VCPU\":2000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[],\"group\":{\"name\":\"web\",\"policy\":\"anti-affinity\"},\"leaves\":\"b\"},\"fingerprint\":\"c2a8fdc74b7805142e7570e93ac72deb\",\"alternates\":[],\"hints\":{},\"warnings\":[]}","move":"destination","group_name":"web"}');
INSERT INTO "changes" VALUES(6,1,'amended','{"id":"fa4854cc-7f1a-46cd-8762-c8472fdc1916","instance_uuid":"w2","host":"b","allocations":{"b":{"VCPU":2000}},"starts_at":1798195687.7780423,"state":"active","aggregate":"default","revision":3,"origin":"{\"instance\":{\"uuid\":\"w2\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"vcpus\":2},\"image_properties\":{},\"project_id\":null,\"demand\":{\"VCPU\":2000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[\"b\"],\"group\":{\"name\":\"web\",\"policy\":\"anti-affinity\"}},\"fingerprint\":\"f79ef297ed7bf3c928fc2b4c163b909d\",\"alternates\":[],\"hints\":{},\"warnings\":[]}","move":"source","group_name":"web"}');
CREATE TABLE choices (
	number BIGINT NOT NULL, 
	instance_uuid VARCHAR(255) NOT NULL, 
	body TEXT, 
	ended_after BIGINT, 
	PRIMARY KEY (number, instance_uuid)
);
INSERT INTO "choices" VALUES(1,'w1','{"host":"a","funnel":[{"stage":"aggregate","dropped":0,"left":3},{"stage":"force_hosts","dropped":2,"left":1},{"stage":"disabled","dropped":0,"left":1},{"stage":"down","dropped":0,"left":1},{"stage":"group","dropped":0,"left":1},{"stage":"capacity: VCPU","dropped":0,"left":1}],"ranked":[{"host":"a","score":0.0,"shares":{"RAMWeigher":0.0}}]}',NULL);
INSERT INTO "choices" VALUES(2,'w2','{"host":"b","funnel":[{"stage":"aggregate","dropped":0,"left":3},{"stage":"force_hosts","dropped":2,"left":1},{"stage":"disabled","dropped":0,"left":1},{"stage":"down","dropped":0,"left":1},{"stage":"group","dropped":0,"left":1},{"stage":"capacity: VCPU","dropped":0,"left":1}],"ranked":[{"host":"b","score":0.0,"shares":{"RAMWeigher":0.0}}]}',NULL);
INSERT INTO "choices" VALUES(3,'w2','{"host":"c","funnel":[{"stage":"aggregate","dropped":0,"left":3},{"stage":"source","dropped":1,"left":2},{"stage":"disabled","dropped":0,"left":2},{"stage":"down","dropped":0,"left":2},{"stage":"group","dropped":1,"left":1},{"stage":"capacity: VCPU","dropped":0,"left":1}],"ranked":[{"host":"c","score":0.0,"shares":{"RAMWeigher":0.0}}]}',NULL);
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
INSERT INTO "claims" VALUES('b3598b98-4de5-4297-b806-8cb030e2876a','w1','a','{"a": {"VCPU": 2000}}',1.79819568776359486579e+09,NULL,'active',NULL,'default',NULL,1,'{"instance":{"uuid":"w1","index":0,"properties":{},"hints":{},"flavor":{"vcpus":2},"image_properties":{},"project_id":null,"demand":{"VCPU":2000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":["a"],"group":{"name":"web","policy":"anti-affinity"}},"fingerprint":"fd71ca0cdb4ce897983923af1b6b17e1","alternates":[],"hints":{},"warnings":[]}',NULL,0,'web');
INSERT INTO "claims" VALUES('ddfa04c4-0570-4247-a122-ada72536806f','w2','c','{"c": {"VCPU": 2000}}',1.79819568778609347346e+09,NULL,'pending',NULL,'default',NULL,5,'{"instance":{"uuid":"w2","index":0,"properties":{},"hints":{},"flavor":{"vcpus":2},"image_properties":{},"project_id":null,"demand":{"VCPU":2000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":[],"group":{"name":"web","policy":"anti-affinity"},"leaves":"b"},"fingerprint":"c2a8fdc74b7805142e7570e93ac72deb","alternates":[],"hints":{},"warnings":[]}','destination',0,'web');
INSERT INTO "claims" VALUES('fa4854cc-7f1a-46cd-8762-c8472fdc1916','w2','b','{"b": {"VCPU": 2000}}',1.79819568777804231641e+09,NULL,'active',NULL,'default',NULL,3,'{"instance":{"uuid":"w2","index":0,"properties":{},"hints":{},"flavor":{"vcpus":2},"image_properties":{},"project_id":null,"demand":{"VCPU":2000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":["b"],"group":{"name":"web","policy":"anti-affinity"}},"fingerprint":"f79ef297ed7bf3c928fc2b4c163b909d","alternates":[],"hints":{},"warnings":[]}','source',0,'web');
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
INSERT INTO "decisions" VALUES(1,'req-0252c642-f4df-4e97-8457-c648e1bfbe52','select_destinations',NULL,1.79819568776445460321e+09,'{"request_id":"req-0252c642-f4df-4e97-8457-c648e1bfbe52","call":"select_destinations","decided_at":1798195687.7644546,"project_id":null,"policy_version":1,"request":{"flavor":{"vcpus":2},"instances":[{"uuid":"w1"}],"group":{"name":"web","policy":"anti-affinity"},"force_hosts":["a"]},"aggregate":"default","stack":"default","draw":"a9226086-bc17-43bd-95df-e66719dcdd19 1"}');
INSERT INTO "decisions" VALUES(2,'req-d0323f9c-42b6-4ddd-95b2-63f809b8154b','select_destinations',NULL,1.79819568777854895593e+09,'{"request_id":"req-d0323f9c-42b6-4ddd-95b2-63f809b8154b","call":"select_destinations","decided_at":1798195687.778549,"project_id":null,"policy_version":1,"request":{"flavor":{"vcpus":2},"instances":[{"uuid":"w2"}],"group":{"name":"web","policy":"anti-affinity"},"force_hosts":["b"]},"aggregate":"default","stack":"default","draw":"a9226086-bc17-43bd-95df-e66719dcdd19 3"}');
INSERT INTO "decisions" VALUES(3,'req-0a82fee5-661f-4d7a-9228-1651cb665979','begin_move',NULL,1.79819568778653669357e+09,'{"request_id":"req-0a82fee5-661f-4d7a-9228-1651cb665979","call":"begin_move","decided_at":1798195687.7865367,"project_id":null,"policy_version":1,"request":{"flavor":{"vcpus":2},"instances":[{"uuid":"w2"}],"group":{"name":"web","policy":"anti-affinity"}},"aggregate":"default","stack":"default","draw":"a9226086-bc17-43bd-95df-e66719dcdd19 5"}');
CREATE TABLE head (
	ledger_id VARCHAR(36) NOT NULL, 
	revision BIGINT NOT NULL, 
	oldest_usable_format INTEGER NOT NULL, 
	PRIMARY KEY (ledger_id)
);
INSERT INTO "head" VALUES('c503a68a-e0df-4950-a8c1-8ec5287231a8',6,2);
CREATE TABLE hosts (
	name VARCHAR(255) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hosts" VALUES('a','{"name":"a","declared":{"name":"a","inventory":{"VCPU":{"total":8}}}}');
INSERT INTO "hosts" VALUES('b','{"name":"b","declared":{"name":"b","inventory":{"VCPU":{"total":8}}}}');
INSERT INTO "hosts" VALUES('c','{"name":"c","declared":{"name":"c","inventory":{"VCPU":{"total":8}}}}');
CREATE TABLE policies (
	version INTEGER NOT NULL, 
	applied_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, author VARCHAR(255), summary TEXT, host_edits TEXT, 
	PRIMARY KEY (version)
);
INSERT INTO "policies" VALUES(1,1.79819568771308827405e+09,'{"version":1,"flavors":{"odd":{"name":"odd","vcpus":1,"extra_specs":{"resources:VGPU":"some"}}}}',NULL,'apply: flavors.odd, hosts.a, hosts.b, hosts.c','{"a":[null,{"name":"a","inventory":{"VCPU":{"total":8}}}],"b":[null,{"name":"b","inventory":{"VCPU":{"total":8}}}],"c":[null,{"name":"c","inventory":{"VCPU":{"total":8}}}]}');
CREATE TABLE workers (
	name VARCHAR(255) NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
CREATE INDEX decisions_by_request ON decisions (request_id);
CREATE INDEX choices_by_instance ON choices (instance_uuid);
COMMIT;
