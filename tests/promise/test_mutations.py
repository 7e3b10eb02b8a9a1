"""The tests can fail: a copy of the library is broken on purpose, one place at a time, and a named test must notice."""

import shutil
from pathlib import Path

import pytest

import batchloom as bl
from tests.promise.mutant import first_failure

# What goes wrong: the file, its code, what replaces that, and the test that notices.
MUTATIONS = {
    "order: a batch's rows get each other's ids": (
        "running/executors/assembly.py",
        "np.array(batch.row_ids, np.int64)",
        "np.array(sorted(batch.row_ids), np.int64)",
        "running/test_outputs.py::test_results_are_in_input_order",
    ),
    "order: a rank predicts in the order of its batches": (
        "running/output/sinks.py",
        "sorted(self._places)",
        "list(self._places)",
        "distributed/test_evaluate.py::test_each_rank_predicts_in_input_order_though_its_batches_go_by_length",
    ),
    "weights: every row weighs the same": (
        "running/scoring/loss.py",
        "counts.numel() // rows).sum(1).double()",
        "counts.numel() // rows).any(1).double()",
        "running/test_loss_and_metrics.py::test_tokens_weigh_equally_and_an_ignored_row_weighs_nothing",
    ),
    "weights: a sliding window scores its overlap again": (
        "running/executors/language.py",
        "range(done - 1, stop - 1)",
        "range(start, stop - 1)",
        "running/test_language_models.py::test_a_long_row_is_scored_by_a_sliding_window_each_token_once",
    ),
    "weights: a filler is learnt from": (
        "loading/fetching.py",
        "torch.full_like(labels, IGNORE)",
        "labels",
        "distributed/test_training.py::test_equal_steps_each_row_once_and_fillers_only_where_splitting_cannot_do",
    ),
    "trimming: outputs keep their padding": (
        "running/unbatch/axes.py",
        "layout.shapes[:, place] = inputs.lengths(axis)",
        "pass",
        "running/test_outputs.py::test_hidden_states_and_attentions_have_each_rows_own_length",
    ),
    "trimming: a generated row loses its end token": (
        "running/executors/decode.py",
        "Completion(torch.tensor(sequence.new),",
        "Completion(torch.tensor(sequence.new[: -sequence.is_finished or None]),",
        "running/test_generate.py::test_each_row_generates_what_it_would_alone",
    ),
    "trimming: padding holds the next row's tokens": (
        "core/ragged.py",
        "np.multiply(padded, real, out=padded)",
        "padded",
        "batching/test_properties.py::test_a_loaders_batches_from_a_plain_table_are_the_collators",
    ),
    "masks: a seeded mask moves with the padding": (
        "batching/objectives/masking.py",
        "if placement.left:",
        "if False:",
        "batching/test_objectives.py::test_a_seeded_mask_belongs_to_the_row",
    ),
    "resume: a loader repeats a batch": (
        "loading/loader.py",
        '"batches_done": self._place.batches,',
        '"batches_done": max(self._place.batches - 1, 0),',
        "loading/test_loader.py::test_resume_gives_exactly_the_rest",
    ),
    "resume: rows past the last finished one count as finished": (
        "running/inputs/schedule.py",
        " & (window.ids < len(done))",
        "",
        "results/test_store.py::test_an_interrupted_run_resumes_to_the_unbroken_result",
    ),
    "resume: the same, on ranks": (
        "running/inputs/schedule.py",
        " & (window.ids < len(done))",
        "",
        "distributed/test_evaluate.py::test_a_folder_resumes_on_another_number_of_ranks_and_no_outputs_travel",
    ),
    "resume: a stream may replay other rows": (
        "running/output/stream_check.py",
        "BLOCK_ROWS, digest) != digest:",
        "BLOCK_ROWS, digest) is None:",
        "results/test_store.py::test_a_stream_that_replays_differently_is_refused",
    ),
    "resume: a rank's part may grow and renumber the stored rows": (
        "running/inputs/sharing.py",
        "stream.check_parts(start, counts)",
        "pass",
        "distributed/test_evaluate.py::test_a_part_of_which_nothing_is_stored_cannot_change_and_renumber_the_others",
    ),
    "ranks: a rank's own counts are added twice": (
        "results/scoring/metrics.py",
        "everyones[:rank] + everyones[rank + 1 :]",
        "everyones",
        "distributed/test_evaluate.py::test_every_row_counts_once_and_comes_in_order",
    ),
    "ranks: parts are numbered wrongly in later windows": (
        "running/inputs/sharing.py",
        "start += total",
        "start += len(ids)",
        "distributed/test_evaluate.py::test_any_number_of_ranks_equals_the_one_row_reference",
    ),
    "ranks: batches left over from a window are dropped": (
        "loading/passes.py",
        "[*left_over, *window]",
        "window",
        "distributed/test_training.py::test_equal_steps_each_row_once_and_fillers_only_where_splitting_cannot_do",
    ),
    "resume: stored rows are not compared": (
        "running/output/resume.py",
        "gap = difference(found.get(key), expected.get(key))",
        "gap = 0",
        "results/test_resume.py::test_a_step_that_does_something_else_is_refused",
    ),
    "ladder: earlier rows are not redone": (
        "running/executors/ladder.py",
        "|= isinstance(error, (ChangedError, CoupledLossError))",
        "|= False",
        "running/test_ladder.py::test_a_late_failure_redoes_the_earlier_rows_their_totals_and_their_metrics",
    ),
    "ladder: predict yields rows that are in doubt": (
        "running/loop.py",
        " and not self.ladder.may_fail",
        "",
        "running/test_ladder.py::test_predict_holds_back_first_rows_that_passed_their_check_by_luck",
    ),
    "check: a wider batch is not checked": (
        "running/executors/check.py",
        " or self._uncovered(batch) or",
        " or",
        "running/test_ladder.py::test_a_leak_that_starts_at_some_width_is_found_in_a_large_model",
    ),
    "check: padding that no mask shows is not looked for": (
        "running/executors/check.py",
        "self._hidden.gaps(batch) or ",
        "",
        "running/test_hidden_padding.py::test_padding_is_found_wherever_it_first_occurs",
    ),
    "check: only chosen values are compared": (
        "running/executors/check.py",
        ' or ["logits"] * bool(logits_leak)',
        "",
        "running/test_ladder.py::test_a_choice_that_happens_to_agree_does_not_hide_its_logits",
    ),
    "collators: another collator's batch is cut": (
        "running/inputs/adoption.py",
        "if self.collate_again is None or is_fully_placed(self):",
        "if True:",
        "running/test_other_collators.py::test_a_step_that_selects_rows_of_a_joined_batch_gets_the_collators_own",
    ),
    "packing: the cache lets rows see each other": (
        "batching/packing.py",
        'items["use_cache"] = False',
        'items["use_cache"] = True',
        "batching/test_packing.py::test_packed_rows_stay_apart",
    ),
    "packing: a row's first token is scored from the row before": (
        "batching/objectives/causal.py",
        "scored[:, offsets_of(tokens.layout.shapes[:, 0])[:-1][tokens.layout.shapes[:, 0] > 0]] = False",
        "pass",
        "running/test_language_models.py::test_scores_equal_the_one_row_reference",
    ),
    "packing: a rounded pack passes the budget": (
        "loading/plan.py",
        "self.max_tokens // multiple * multiple",
        "self.max_tokens",
        "batching/test_packing.py::test_a_loader_packs_each_row_once_within_the_budget",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_each_mutation_still_fits_the_source_and_names_a_test(mutation):
    file, code, _, test = MUTATIONS[mutation]
    name, _, case = test.partition("::")
    assert (Path(bl.__file__).parent / file).read_text(encoding="utf-8").count(code) == 1
    assert f"def {case}(" in (Path(__file__).parents[1] / name).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_library_fails_a_test(mutation, tmp_path):
    file, code, broken, test = MUTATIONS[mutation]
    copy = shutil.copytree(Path(bl.__file__).parent, tmp_path / "batchloom", ignore=shutil.ignore_patterns("*.pyc"))
    source = (copy / file).read_text(encoding="utf-8")
    (copy / file).write_text(source.replace(code, broken), encoding="utf-8")

    name, _, case = test.partition("::")
    failure = first_failure(tmp_path, f"{Path(__file__).parents[1] / name}::{case}")
    print(failure)
    assert failure is not None, "the test does not notice"
    assert not any(slip in failure for slip in ("NameError", "SyntaxError", "ImportError", "hangs")), "a slip, not this"
