import pytest
import torch

import movielens
import train_hstu
import train_raw_ids
import train_recommender
from support.cpp_examples import run_example

CLEAN = "userId,movieId,rating,timestamp\n1,10,4.5,99\n2,20,3.0,99\n"


def check_training(frame, folder):
    trainers, tests = train_recommender.fit(frame, 2, folder)
    trained, plain = (auc for auc, _ in train_recommender.score(trainers, tests).values())
    assert trained >= 0.77
    assert trained == pytest.approx(plain, abs=0.005)
    served = train_recommender.serve_each_way(trainers["opsmith"].model, tests, folder)
    exact, int4, int8, by_deltas = served.values()
    assert int4[0] < exact[0] / 5
    assert exact[1] == pytest.approx(trained, abs=1e-6)
    assert int8[1] == by_deltas[1] == pytest.approx(trained, abs=1e-4)
    assert int4[1] == pytest.approx(trained, abs=0.002)


def test_the_recommender_learns_the_bundled_sample_and_is_served_from_cpp(tmp_path):
    check_training(movielens.sample(), tmp_path)
    assert "Applied delta 4" in run_example("serve_recommender", tmp_path, "disk")


def test_the_recommender_learns_a_download(request, tmp_path):
    if (path := request.config.getoption("--movielens")) is None:
        pytest.skip("needs --movielens PATH")
    check_training(movielens.read(path), tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "My ratings\n\n" + CLEAN.upper().replace("\n2", "\n\n,,,\n2"),
        'Rating\t"Movie ID"\tuser_id\n4.5\t10\t1\n3\t 20 \t2\n',
        "1::10::4.5::99\n2::20::3::99\n",
    ],
)
def test_ratings_as_people_save_them(tmp_path, text):
    (tmp_path / "Ratings.csv").write_text(text, newline="")
    (tmp_path / "movies.csv").write_bytes(b'movieId,title,genres\n10,"Caf\xe9, The",Drama|War\n')
    assert movielens.read(tmp_path).to_numpy().tolist() == [
        [1, 10, 4.5, "Drama|War"],
        [2, 20, 3, ""],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no UTF-8 header"),
        ("userId,movieId,rating\n", "no rows"),
        ("\0".join(CLEAN), "is not UTF-8 text"),
        (CLEAN + "3,30,great,99\n", "line 4: rating must be a number from 0 to 5, got 'great'"),
        (CLEAN + "\n3,,4,99\n", "line 5: film must be a whole number"),
        (CLEAN + "3,30,4,5,99\n", "line 4: last field must be empty or absent"),
    ],
)
def test_bad_ratings_name_the_cause(tmp_path, text, message):
    (tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        movielens.read(tmp_path / "ratings.csv")


def test_training_works_without_genres(tmp_path):
    frame = movielens.sample().head(3000).assign(genres="")
    assert train_recommender.score(*train_recommender.fit(frame, 3, tmp_path))["opsmith"][0] > 0.6


def test_a_budget_of_rows_beats_the_hashing_trick():
    found = train_raw_ids.compare(movielens.in_time_order().head(30_000), budget=500)
    assert found["evictions"] > found["hashed rows"] > found["dynamic rows"] == 500
    assert found["dynamic AUC"] > found["hashed AUC"] > 0.6


def test_histories_are_in_the_order_of_time(tmp_path):
    (path := tmp_path / "ratings.csv").write_text(CLEAN + "1,30,2,100\n1,40,2,7\n")
    assert movielens.histories(tmp_path) == [[40, 10, 30], [20]]
    path.write_text(CLEAN + "1,30,2,9.65E+08\n")
    with pytest.raises(ValueError, match="line 4: time must be a whole number"):
        movielens.histories(path)


def test_hstu_gives_the_same_jagged_and_padded():
    films = train_hstu.Films(movielens.histories()[:40])
    models = [model.eval() for model in train_hstu.make_models(films.count).values()]
    batch = train_hstu.Batch(films.known[:9])
    torch.testing.assert_close(*(model(batch) for model in models), rtol=1e-3, atol=1e-4)


def test_hstu_learns_what_popularity_cannot():
    # Each user goes round the same 60 films, from a start of their own.
    films = train_hstu.Films([[(start + i) % 60 for i in range(12)] for start in range(120)])
    model = train_hstu.make_models(films.count)["opsmith"]
    train_hstu.train({"opsmith": model}, films, epochs=10)
    assert films.hit_rate(model.scores_of_next) > 0.9 > 0.4 > films.hit_rate(films.popularity)
