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
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE changes (
	revision BIGINT NOT NULL, 
	position INTEGER NOT NULL, 
	kind VARCHAR(32) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (revision, position)
);
INSERT INTO "changes" VALUES(1,0,'policy','{"version":1,"flavors":{"m1":{"name":"m1","vcpus":1}},"disabled":{"cpu-02":"fan repair"}}');
INSERT INTO "changes" VALUES(1,1,'hosts','{"name":"cpu-01","declared":{"name":"cpu-01","inventory":{"VCPU":{"total":8},"MEMORY_MB":{"total":8192}}}}');
INSERT INTO "changes" VALUES(2,0,'policy','{"version":2,"stacks":{"pack":{"filters":[{"name":"DifferentHostFilter"},{"name":"ImagePropertiesFilter","options":{"image_properties_default_architecture":null}}],"weighers":{"GPUWeigher":{"multiplier":-1.0},"RAMWeigher":{}}}},"aggregates":{"gpu":{"hosts":["gpu-*"],"stack":"pack"}},"flavors":{"m1":{"name":"m1","vcpus":1}},"disabled":{"cpu-02":"fan repair"}}');
INSERT INTO "changes" VALUES(3,0,'hosts','{"name":"gpu-01","report":{"name":"gpu-01","inventory":{"VCPU":{"total":8}},"used":{"VCPU":1.0},"capabilities":{"gpus":2}},"counted":{"PGPU":2000},"foreign":{"gpu-01":{"VCPU":1000}}}');
INSERT INTO "changes" VALUES(4,0,'claimed','{"id":"e6e8379b-32af-402f-89d4-cd2e226d6a87","instance_uuid":"running","host":"gpu-01","allocations":{"gpu-01":{"PGPU":1000,"VCPU":2000}},"starts_at":1798188284.8157845,"expires_at":2798188284.8157845,"aggregate":"gpu","project_id":"ml","revision":3,"origin":"{\"instance\":{\"uuid\":\"running\",\"index\":0,\"properties\":{},\"hints\":{\"different_host\":[\"x\"]},\"flavor\":{\"vcpus\":2,\"extra_specs\":{\"gpus\":\"1\"}},\"image_properties\":{},\"project_id\":\"ml\",\"demand\":{\"PGPU\":1000,\"VCPU\":2000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[]},\"fingerprint\":\"4d927329eb23e1c8dc4ae77fc7c976ba\",\"alternates\":[],\"hints\":{\"different_host\":\"honored\"},\"warnings\":[]}"}');
INSERT INTO "changes" VALUES(5,0,'activated','"e6e8379b-32af-402f-89d4-cd2e226d6a87"');
INSERT INTO "changes" VALUES(6,0,'claimed','{"id":"888613a6-bf92-4552-990c-30610fbdcf41","instance_uuid":"waiting","host":"cpu-01","allocations":{"cpu-01":{"VCPU":1000}},"starts_at":1798188284.821972,"expires_at":2798188284.821972,"aggregate":"default","revision":5,"origin":"{\"instance\":{\"uuid\":\"waiting\",\"index\":0,\"properties\":{},\"hints\":{},\"flavor\":{\"name\":\"m1\",\"vcpus\":1},\"image_properties\":{},\"project_id\":null,\"demand\":{\"VCPU\":1000},\"aggregate\":null,\"availability_zone\":null,\"ignore_hosts\":[],\"force_hosts\":[]},\"fingerprint\":\"ba4290a9cf826233ef1f7498857d41e9\",\"alternates\":[],\"hints\":{},\"warnings\":[]}"}');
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
	origin TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "claims" VALUES('e6e8379b-32af-402f-89d4-cd2e226d6a87','running','gpu-01','{"gpu-01": {"PGPU": 1000, "VCPU": 2000}}',1.79818828481578445437e+09,NULL,'active',NULL,'gpu','ml',3,'{"instance":{"uuid":"running","index":0,"properties":{},"hints":{"different_host":["x"]},"flavor":{"vcpus":2,"extra_specs":{"gpus":"1"}},"image_properties":{},"project_id":"ml","demand":{"PGPU":1000,"VCPU":2000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":[]},"fingerprint":"4d927329eb23e1c8dc4ae77fc7c976ba","alternates":[],"hints":{"different_host":"honored"},"warnings":[]}');
INSERT INTO "claims" VALUES('888613a6-bf92-4552-990c-30610fbdcf41','waiting','cpu-01','{"cpu-01": {"VCPU": 1000}}',1.7981882848219718933e+09,NULL,'pending',2.79818828482197189339e+09,'default',NULL,5,'{"instance":{"uuid":"waiting","index":0,"properties":{},"hints":{},"flavor":{"name":"m1","vcpus":1},"image_properties":{},"project_id":null,"demand":{"VCPU":1000},"aggregate":null,"availability_zone":null,"ignore_hosts":[],"force_hosts":[]},"fingerprint":"ba4290a9cf826233ef1f7498857d41e9","alternates":[],"hints":{},"warnings":[]}');
CREATE TABLE contacts (
	name VARCHAR(255) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "contacts" VALUES('gpu-01','{"host":"gpu-01","heard_at":1798188284.747198,"boot_id":"b","seq":7,"direct":true}');
CREATE TABLE head (
	ledger_id VARCHAR(36) NOT NULL, 
	revision BIGINT NOT NULL, 
	oldest_usable_format INTEGER NOT NULL, 
	PRIMARY KEY (ledger_id)
);
INSERT INTO "head" VALUES('68545dbc-7f8a-433f-bd88-893a41949d0f',6,1);
CREATE TABLE hosts (
	name VARCHAR(255) NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hosts" VALUES('cpu-01','{"name":"cpu-01","declared":{"name":"cpu-01","inventory":{"VCPU":{"total":8},"MEMORY_MB":{"total":8192}}}}');
INSERT INTO "hosts" VALUES('gpu-01','{"name":"gpu-01","report":{"name":"gpu-01","inventory":{"VCPU":{"total":8}},"used":{"VCPU":1.0},"capabilities":{"gpus":2}},"counted":{"PGPU":2000},"foreign":{"gpu-01":{"VCPU":1000}}}');
CREATE TABLE policies (
	version INTEGER NOT NULL, 
	applied_at DOUBLE NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "policies" VALUES(1,1.79818828470428371431e+09,'{"version":1,"flavors":{"m1":{"name":"m1","vcpus":1}},"disabled":{"cpu-02":"fan repair"}}');
INSERT INTO "policies" VALUES(2,1.79818828474439930918e+09,'{"version":2,"stacks":{"pack":{"filters":[{"name":"DifferentHostFilter"},{"name":"ImagePropertiesFilter","options":{"image_properties_default_architecture":null}}],"weighers":{"GPUWeigher":{"multiplier":-1.0},"RAMWeigher":{}}}},"aggregates":{"gpu":{"hosts":["gpu-*"],"stack":"pack"}},"flavors":{"m1":{"name":"m1","vcpus":1}},"disabled":{"cpu-02":"fan repair"}}');
COMMIT;
