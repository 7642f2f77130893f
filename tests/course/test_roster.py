"""Rosters as spreadsheets save them, and names as files carry them."""

import pytest

from kernelbook._course.roster import Student, read_roster, whose

CLEAN = [Student("1007", "Élève Un", "un@example.edu"), Student("42", "Pupil O'Two", "p2@example.edu")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,name,email\n1007,Élève Un,un@example.edu\n42,Pupil O'Two,p2@example.edu", "utf-8"),
        ("sep=;\r\nAutumn;;\r\n;;\r\nE-mail;Student ID;Full Name\r\nun@example.edu;1007,0;Élève Un\r\n;;\r\n"
         "p2@example.edu;42,0;Pupil O'Two\r\n", "cp1252"),
        ("Surname\tFirst name\tID number\tEmail address\tGroup\nUn\tÉlève\t1,007\tun@example.edu\tA\n"
         "O'Two\tPupil\t42\tp2@example.edu\n", "utf-16"),
        (',ID,Name,Email,\n,"=""1007""", Élève\u00a0 Un ,un@example.edu,\n,\'42,"Pupil O\'Two",p2@example.edu,\n'
         ",42,Pupil O'Two,p2@example.edu", "utf-8-sig"),
    ],
)  # fmt: skip
def test_a_saved_roster_reads_like_a_clean_one(text, encoding, tmp_path):
    (tmp_path / "roster.csv").write_bytes(text.encode(encoding))
    assert read_roster(tmp_path / "roster.csv") == CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1007,Élève Un", "no header row"),
        ("id,name\n", "no students"),
        ("id,name\n1.23457E+11,A", "row 2: the id 1.23457E.11 has lost digits"),
        ("id,name\n7,A\n007,B", "row 3: B 007 cannot be told from A 7"),
        ("id,name\n7,Un, Élève", "row 2: it has 3 cells"),
    ],
)
def test_a_roster_that_cannot_be_trusted_is_refused(text, words, tmp_path):
    (tmp_path / "roster.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=words):
        read_roster(tmp_path / "roster.csv")


CLASS = [*CLEAN, Student("2", "Élève Un Bis"), Student("x9", "學生"), Student("", "Léa"), Student("", "Lea")]


@pytest.mark.parametrize(
    ("path", "students"),
    [
        ("001007.ipynb", [0]),
        ("a1_matmul - 1007 (2).ipynb", [0]),
        ("UN, ELEVE/a1.ipynb", [0]),
        ("uneleve_LATE_555_666_a1.ipynb", [0]),
        ("Élève Un Bis_1_assignsubmission_file_/a1.ipynb", [2]),
        ("tuesday/pupil otwo.ipynb", [1]),
        ("p2@example.edu/a1.ipynb", [1]),
        ("2/a1.ipynb", [2]),
        ("學生 a1.ipynb", [3]),
        ("léa.ipynb", [4]),
        ("lea a1.ipynb", [4, 5]),
        ("Pupil O'Two_1007.ipynb", [0, 1]),
        ("a1 (2).ipynb", []),
        ("10070.ipynb", []),
    ],
)
def test_whose_a_file_is(path, students):
    assert whose(path.split("/"), CLASS) == [CLASS[n] for n in students]
