CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1);
INSERT INTO waybill.mirror VALUES ('link', 's1', 2, 49938432, NULL, NULL, false, false, false);
INSERT INTO waybill.mirror_object VALUES ('link', 's1', '2615.2200.0', convert_to('{key,2615.2200.0,parent,0.0.0,kind,schema,name,public,comment,standard public schema,grant public,USAGE,owner,pg_database_owner}', 'UTF8'), '', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('link', 's1', '1259.16385.0', convert_to('{key,1259.16385.0,parent,2615.2200.0,kind,table,name,item,filenode,16385,owner,postgres}', 'UTF8'), '', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('link', 's1', '1259.16385.1', convert_to('{key,1259.16385.1,parent,1259.16385.0,kind,column,name,id,not_null,as ,type,23/-1/0 integer,version,725}', 'UTF8'), '', NULL, false);
INSERT INTO waybill.mirror_object VALUES ('link', 's1', '1259.16388.0', convert_to('{key,1259.16388.0,parent,1259.16385.0,kind,index,name,item_pkey,constraint,PRIMARY KEY/,constraint_definition,PRIMARY KEY (id),definition,USING btree (id),shape,b08aef6f2576be7ae7de5b478bdab701,unique,UNIQUE }', 'UTF8'), '', NULL, false);
