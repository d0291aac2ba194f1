-- A database as schema version 3 wrote it. Every later release must open it, so never change this file.
BEGIN TRANSACTION;
CREATE TABLE sentkit_corrections (
  text_digest BINARY(16) NOT NULL,
  aspect_id INTEGER NOT NULL,
  head_digest BINARY(16) NOT NULL,
  post_id BIGINT NOT NULL,
  head_number INTEGER NOT NULL,
  head TEXT NOT NULL,
  task VARCHAR(16) NOT NULL,
  name TEXT NOT NULL,
  score DOUBLE,
  corrected_at BIGINT NOT NULL,
  PRIMARY KEY (text_digest, aspect_id, head_digest)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_corrections" VALUES(X'7E73C0AB926E49020138D92E1D5BB5D9',0,X'D9FF09800E17936C2DE8910EC5DABEB7',2,0,'label','multiclass','neutral',NULL,1799445993);
CREATE TABLE sentkit_incidents (
  watch BINARY(16) NOT NULL,
  topic_id INTEGER NOT NULL,
  notified_at BIGINT NOT NULL,
  claim_token BINARY(16),
  claim_expires_at BIGINT,
  PRIMARY KEY (watch, topic_id)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_incidents" VALUES(X'5E9F0648D4EF9B5271AC53F715269BC7',1,1709370000,NULL,NULL);
CREATE TABLE sentkit_labels (
  id INTEGER NOT NULL,
  digest BINARY(16) NOT NULL,
  model_release TEXT NOT NULL,
  head_number INTEGER NOT NULL,
  head TEXT NOT NULL,
  name TEXT NOT NULL,
  task VARCHAR(16) DEFAULT 'multiclass' NOT NULL,
  is_correction BOOLEAN DEFAULT 0 NOT NULL,
  PRIMARY KEY (id),
  UNIQUE (digest)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_labels" VALUES(1,X'9584D5932F07715C9589F0FB0F0265BD','r1',0,'label','negative','multiclass',0);
INSERT INTO "sentkit_labels" VALUES(2,X'5AB50B1365EAD2196A42EB655C9DC8BB','r1',0,'label','neutral','multiclass',0);
INSERT INTO "sentkit_labels" VALUES(3,X'57692CCF4504A0A91F36CEBF7C3477B4','r1',0,'label','positive','multiclass',0);
INSERT INTO "sentkit_labels" VALUES(4,X'C48BCCDD321696D8558BDDD2F0FEB25A','r1',0,'label','neutral','multiclass',1);
CREATE TABLE sentkit_post_topics (
  posted_at BIGINT NOT NULL,
  post_id BIGINT NOT NULL,
  topic_id INTEGER NOT NULL,
  aspect_id INTEGER DEFAULT 0 NOT NULL,
  PRIMARY KEY (posted_at, post_id, topic_id)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_post_topics" VALUES(1709253000,1,1,0);
INSERT INTO "sentkit_post_topics" VALUES(1709341200,2,1,0);
INSERT INTO "sentkit_post_topics" VALUES(1709366400,3,2,0);
CREATE TABLE sentkit_posts (
  id INTEGER NOT NULL,
  digest BINARY(16) NOT NULL,
  source_id TEXT,
  posted_at BIGINT NOT NULL,
  text TEXT NOT NULL,
  PRIMARY KEY (id),
  UNIQUE (digest)
);
INSERT INTO "sentkit_posts" VALUES(1,X'6B02C11E7CA8A09371048FAB5B02B5A8','7',1709253000,'negative 0.8 太慢了😡 #Acme#');
INSERT INTO "sentkit_posts" VALUES(2,X'8CE4B5D6584C919085FCD1C3B8DFD9F2',NULL,1709341200,'positive  Café #acme');
INSERT INTO "sentkit_posts" VALUES(3,X'CB1DD5C5013BAA1D4DBECCA6F1E41D55',NULL,1709366400,'neutral');
CREATE TABLE sentkit_predictions (
  posted_at BIGINT NOT NULL,
  post_id BIGINT NOT NULL,
  head_number INTEGER NOT NULL,
  label_id INTEGER NOT NULL,
  confidence DOUBLE NOT NULL,
  mostly_unknown BOOLEAN DEFAULT 0 NOT NULL,
  aspect_id INTEGER DEFAULT 0 NOT NULL,
  score DOUBLE,
  PRIMARY KEY (posted_at, post_id, head_number)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_predictions" VALUES(1709253000,1,0,1,0.8,0,0,NULL);
INSERT INTO "sentkit_predictions" VALUES(1709341200,2,0,4,0.9,0,0,NULL);
INSERT INTO "sentkit_predictions" VALUES(1709366400,3,0,2,0.9,1,0,NULL);
CREATE TABLE sentkit_schema (
  version INTEGER NOT NULL,
  PRIMARY KEY (version)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_schema" VALUES(3);
CREATE TABLE sentkit_settings (
  name VARCHAR(64) NOT NULL,
  value TEXT NOT NULL,
  PRIMARY KEY (name)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_settings" VALUES('timezone','Asia/Shanghai');
CREATE TABLE sentkit_topics (
  id INTEGER NOT NULL,
  digest BINARY(16) NOT NULL,
  name TEXT NOT NULL,
  is_brand BOOLEAN DEFAULT 0 NOT NULL,
  PRIMARY KEY (id),
  UNIQUE (digest)
)
 WITHOUT ROWID

;
INSERT INTO "sentkit_topics" VALUES(1,X'07FAD54F7446269AFC481E306A48F046','Acme',0);
INSERT INTO "sentkit_topics" VALUES(2,X'108145F7D497D78447F19D60F332A475','(no topic)',0);
COMMIT;
