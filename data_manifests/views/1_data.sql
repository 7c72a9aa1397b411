-- The views of `afrislm sql`, over the tables of one run. docs/store.md describes their columns.

CREATE VIEW pairs AS
SELECT mix, id, role, src_lang, tgt_lang, src, tgt, source, row, line, changes FROM curate_kept;

CREATE VIEW rejected AS
SELECT mix, id, role, src_lang, tgt_lang, src, tgt, source, row, line, changes,
       reason, duplicate_of_source, duplicate_of_row, test_sentence
FROM curate_rejected;

CREATE VIEW occurrences AS
SELECT mix, id, role, source, row, line, src_lang, tgt_lang, NULL AS reason FROM curate_kept
UNION ALL
SELECT mix, id, role, source, row, line, src_lang, tgt_lang, reason FROM curate_rejected;

CREATE VIEW audit AS FROM audit_filters;

CREATE VIEW calibration AS FROM calibrate_statistics;

CREATE VIEW human_scores AS FROM calibrate_scores;

-- Under lazy scoring, a mix has the tables score_sample and sieve_scores. Otherwise it has only score_scores.
CREATE VIEW scores AS SELECT * EXCLUDE (weight) FROM score_scores UNION ALL BY NAME FROM sieve_scores;
CREATE VIEW scores AS SELECT * EXCLUDE (weight) FROM score_scores;
CREATE VIEW scores AS FROM sieve_scores;

CREATE VIEW thresholds AS FROM select_thresholds;

CREATE VIEW mix AS FROM mix_examples;
CREATE VIEW teacher_rejected AS FROM synthesize_rejected;

-- Under adaptive fan-out.
CREATE VIEW teacher_skipped AS FROM synthesize_skipped;
CREATE VIEW adaptive_recall AS FROM route_recall;
CREATE VIEW adaptive_sample AS SELECT * EXCLUDE (origin, language) FROM route_sample;
